"""Loading of user-written YAML configuration files."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import yaml

from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.paths import expand_path, open_text

MAX_YAML_BYTES = 1 << 20
_MAX_EXPANDED_SIZE = 4 * MAX_YAML_BYTES
_NODE_OVERHEAD = 16  # added to each node's length, so that empty nodes count towards the expanded size
_SYNTAX_HINT = "YAML needs plain spaces to indent and after a colon, and 'single quotes' around a Windows path."
_DISABLED_TAG_SUFFIXES = (":int", ":float", ":timestamp", ":value")
_INTEGER_PATTERN = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT_PATTERN = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+)$")


def _filter_resolvers(resolvers: list[tuple[str, re.Pattern[str]]]) -> list[tuple[str, re.Pattern[str]]]:
    return [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(_DISABLED_TAG_SUFFIXES)]


class _ConfigLoader(yaml.SafeLoader):
    """A loader with decimal numbers only. In YAML 1.1, `010` is 8, `1:30` is 90 and `1e-4` is a string."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: _filter_resolvers(resolvers)
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _validate_document(node)
        return super().construct_document(node)


_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:int", _INTEGER_PATTERN, "-+0123456789")
_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT_PATTERN, "-+0123456789.")


def _validate_document(root: yaml.Node) -> None:
    """Check every node with aliases expanded, since a few lines of aliases can expand to billions of values."""
    stack = [root]
    expanded_size = 0
    while stack:
        node = stack.pop()
        expanded_size += _NODE_OVERHEAD + len(node.value)
        if expanded_size > _MAX_EXPANDED_SIZE:
            raise ValueError("its aliases make it too large")
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            for key_and_value in node.value:
                stack += key_and_value
        elif isinstance(node, yaml.SequenceNode):
            stack += node.value
        elif re.search("[\0\ud800-\udfff]", node.value):
            raise yaml.MarkedYAMLError(problem="a \\ escape encodes no character", problem_mark=node.start_mark)


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    """Reject a duplicate key, of which PyYAML would silently keep the last value."""
    key_counts = Counter(key.value for key, _ in mapping.value if isinstance(key, yaml.ScalarNode))
    for key, count in key_counts.items():
        if count > 1:
            raise ValueError(f"it sets {key} twice")


def load_yaml(path: Path) -> dict[str, Any]:
    """Load a YAML file whose top level is a mapping.

    Raises:
        AllmError: If the file is unreadable, invalid, larger than `MAX_YAML_BYTES` or not a mapping.
    """
    with open_text(path) as file:
        text = file.read(MAX_YAML_BYTES + 1)
    if len(text) > MAX_YAML_BYTES:
        raise AllmError(f"{path} is over the limit of 1 MB for a settings file.")
    # An explicit tag such as !!bool can raise any exception type for an invalid value.
    with wrap_errors(f"Cannot read {path}", _SYNTAX_HINT, Exception):
        try:
            settings = yaml.load(text, _ConfigLoader)
        except yaml.MarkedYAMLError as error:
            location = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else str(path)
            cause = ", ".join(filter(None, [error.context, error.problem]))
            raise AllmError(f"{location}: {cause}. {_SYNTAX_HINT}") from error
    if not isinstance(settings, dict):
        raise AllmError(f"{path} must hold lines of the form `name: value`.")
    return {str(key): value for key, value in settings.items()}


def resolve_yaml_path(name: str, builtin_directory: Path, description: str) -> Path:
    """Resolve `name` as the stem of a YAML file in `builtin_directory`, or else as a path.

    Raises:
        AllmError: If there is no such file. The message calls it `description`, such as "config".
    """
    builtin_paths = {path.stem: path for path in sorted(builtin_directory.glob("*.yaml"))}
    path = builtin_paths.get(name) or expand_path(name)
    if not path.is_file():
        raise AllmError(f"There is no {description} {name}. Give a YAML file, or one of {', '.join(builtin_paths)}.")
    return path


def convert_to_argv(settings: dict[str, Any]) -> list[str]:
    """Convert YAML settings to command-line arguments, so that one parser converts and validates both."""
    argv = []
    for name, value in settings.items():
        if value is None or value == []:
            continue
        if isinstance(value, list):
            argv += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            argv.append(f"--{name}={json.dumps(value, default=str, skipkeys=True)}")
        elif value is False and name.endswith("_strategy"):  # YAML parses an unquoted `no` as false
            argv.append(f"--{name}=no")
        else:
            argv.append(f"--{name}={value}")
    return argv
