"""Upload of a model's public files and its model card. Other files in the model directory are never uploaded."""

import json
import shlex
import tempfile
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RevisionNotFoundError
from safetensors import SafetensorError, safe_open

from allm.errors import AllmError
from allm.hub.model_card import render_model_card
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.integrity import load_verified_metadata, verify_model_files
from allm.storage.metadata import METADATA_NAME, MODEL_CARD_NAME, ModelMetadata
from allm.utils.error_handling import wrap_errors
from allm.utils.hub import limit_hub_timeouts
from allm.utils.logging import logger


@dataclass(frozen=True)
class HubRepository:
    """The destination of an upload.

    Attributes:
        repo_id: `owner/name`, or `name` in the namespace of the token's user.
        public: Whether the model may be public. If false, an existing public repository is rejected.
        revision: The branch to commit to. Default: `main`.
        token: A token with write access. Default: that of `hf auth login` or `HF_TOKEN`.
    """

    repo_id: str
    public: bool = False
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    def create(self) -> str:
        """Create the repository and branch if they are missing, verify write access, and return `owner/name`.

        Raises:
            AllmError: If the token is missing or cannot write, or the repository is public and `public` is false.
        """
        if not (self.token or get_token()):
            raise AllmError("Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi(token=self.token)
        hint = "Check the id, the connection, and that the token has write access."
        with wrap_errors(f"Cannot create {self.repo_id} on the Hub", hint, Exception), limit_hub_timeouts():
            repo_id = api.create_repo(self.repo_id, private=not self.public, exist_ok=True).repo_id
            # `create_repo` accepts a read-only token for an existing repository. This does not, and uploads nothing.
            api.preupload_lfs_files(repo_id, [CommitOperationAdd(MODEL_CARD_NAME, b"allm")])
            if not self.public and _is_public(api, repo_id):
                raise AllmError(
                    f"{repo_id} exists and is public. Choose another id, or agree to publish the model with "
                    "`allm push --public` or --hub_private_repo false."
                )
            if self.revision:
                api.create_branch(repo_id, branch=self.revision, exist_ok=True)
        return repo_id

    def push_model(self, model_directory: Path) -> None:
        """Upload a model in a single commit, so that the repository never holds a partial model.

        Raises:
            AllmError: If `model_directory` is not an intact allm model, or the upload fails.
        """
        if not (model_directory / DETECTOR_CONFIG_NAME).exists():
            raise AllmError(
                f"{model_directory} is not an allm model. `allm calibrate` converts a transformers classifier to one."
            )
        config = DetectorConfig.load(model_directory)
        metadata = load_verified_metadata(model_directory, config)
        with verify_model_files(model_directory, config):
            _validate_file_formats(model_directory, metadata.public_files)
        repo_id = self.create()
        api = HfApi(token=self.token)

        retry_command = ["allm", "push", str(model_directory), repo_id]
        if self.public:
            retry_command.append("--public")
        if self.revision:
            retry_command += ["--revision", self.revision]
        retry_hint = f"The model in {model_directory} is intact. Try again with: {shlex.join(retry_command)}"
        with wrap_errors(f"The upload to {repo_id} failed", retry_hint, Exception), limit_hub_timeouts():
            local_names = (*metadata.public_files, DETECTOR_CONFIG_NAME)
            files: dict[str, Path | bytes] = {name: model_directory / name for name in local_names}
            files[METADATA_NAME] = replace(metadata, files=metadata.public_files).to_json().encode()
            files[MODEL_CARD_NAME] = render_model_card(repo_id, config, metadata, model_directory).encode()
            # A previous model's adapters or weight shards would otherwise be loaded with this model.
            stale_names = self._list_remote_model_files(api, repo_id) - files.keys()
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            deletions = [CommitOperationDelete(name) for name in sorted(stale_names)]
            api.create_commit(
                repo_id, [*additions, *deletions], commit_message="Upload an allm model", revision=self.revision
            )
        model_name = f"{repo_id}@{self.revision}" if self.revision else repo_id
        logger.info("Pushed to %s. Next: allm detect %s FILE", model_name, model_name)

    def _list_remote_model_files(self, api: HfApi, repo_id: str) -> set[str]:
        """Return the files of the repository that its `about.json` lists, if it has a valid one."""
        with tempfile.TemporaryDirectory() as cache_directory:
            try:
                path = api.hf_hub_download(repo_id, METADATA_NAME, revision=self.revision, cache_dir=cache_directory)
                remote_metadata = ModelMetadata.load(Path(path).parent)
            except RemoteEntryNotFoundError, RevisionNotFoundError, AllmError:
                return set()
        return set(remote_metadata.files) & set(api.list_repo_files(repo_id, revision=self.revision))


def _validate_file_formats(model_directory: Path, names: list[str]) -> None:
    """Reject truncated files, also in a model without checksums, so that they cannot replace a model on the Hub."""
    for name in names:
        path = model_directory / name
        message = f"{path} is missing or damaged"
        with wrap_errors(message, "Copy the model again.", OSError, ValueError, SafetensorError):
            path.stat()
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")


def _is_public(api: HfApi, repo_id: str) -> bool:
    try:
        return api.model_info(repo_id, revision="main").private is False
    except HfHubHTTPError as error:
        if error.response.status_code == HTTPStatus.NOT_FOUND:  # the repository has no commit yet
            return False
        raise
