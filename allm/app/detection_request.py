"""The parsed and validated form of a `POST /detect` or `POST /review` request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException

from allm.app.uploads import Upload

BOOLEAN_OPTIONS = ("explain", "per_channel")
TRUE_VALUES = ("true", "1", "yes", "on", "")  # A query parameter without a value, as in `?explain`, is true.
FALSE_VALUES = ("false", "0", "no", "off")


@dataclass(frozen=True)
class DetectionRequest:
    """An upload and its detection options. `model_names` is empty if the client selected no model."""

    upload: Upload
    model_names: list[str]
    explain: bool = False
    per_channel: bool = False

    @classmethod
    def from_fields(
        cls, upload: Upload, fields: Sequence[tuple[str, str]], served_names: Collection[str]
    ) -> DetectionRequest:
        """Build a request from the `(name, value)` pairs of the query string and the form.

        Raises:
            HTTPException: With status 404 for a model that is not in `served_names`, or 400 for an invalid option.
        """
        validate_option_names(fields, ("model", *BOOLEAN_OPTIONS))
        model_names = []
        boolean_options = {}
        for name, value in fields:
            if name == "model":
                validate_model_name(value, served_names)
                model_names.append(value)
            else:
                boolean_options[name] = parse_boolean(name, value)
        unique_model_names = list(dict.fromkeys(model_names))
        return cls(upload, unique_model_names, **boolean_options)


def validate_option_names(fields: Sequence[tuple[str, str]], valid_names: Sequence[str]) -> None:
    """Raise `HTTPException` with status 400 if the name of any field is not in `valid_names`."""
    for name, _ in fields:
        if name not in valid_names:
            message = f"Unknown option {name!r}. Choose from: {', '.join(valid_names)}."
            raise HTTPException(HTTPStatus.BAD_REQUEST, message)


def validate_model_name(model_name: str, served_names: Collection[str]) -> None:
    """Raise `HTTPException` with status 404 if `model_name` is not in `served_names`."""
    if model_name not in served_names:
        message = f"Unknown model {model_name!r}. Choose from: {', '.join(served_names)}."
        raise HTTPException(HTTPStatus.NOT_FOUND, message)


def parse_boolean(name: str, value: str) -> bool:
    """Parse the `value` of the option `name`, or raise `HTTPException` with status 400."""
    if value.lower() in TRUE_VALUES:
        return True
    if value.lower() in FALSE_VALUES:
        return False
    raise HTTPException(HTTPStatus.BAD_REQUEST, f"Option {name} must be true or false, got {value!r}.")
