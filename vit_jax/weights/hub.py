"""Downloads a model from the Hugging Face hub into the hub's own cache: configs, then weights."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from vit_jax.errors import UserError
from vit_jax.weights.model_files import ADAPTER_CONFIG, file_names, weight_files

_LOG = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class _UnreachableError(UserError):
    """The hub gave no answer about the model, so a cached copy will do."""


def fetch_repository(address: str, check: Callable[[Path], None]) -> Path:
    """Returns the local folder of `hf://OWNER/NAME[@REVISION]`, with one copy of its weights.

    `check` is given the folder when it has only the configs, and may refuse the model.
    """
    repository, _, revision = address.removeprefix("hf://").strip("/").partition("@")
    try:
        # `snapshot_download` would list the files with no timeout.
        with _explain_errors():
            found = huggingface_hub.HfApi().model_info(
                repository, revision=revision or None, timeout=_TIMEOUT_SECONDS
            )
    except _UnreachableError as error:
        if not (cached := _cached_folder(repository, revision or None)):
            raise UserError(f"{error} The model is not in the hub's cache.") from error
        _LOG.info("Took the cached copy, because %s", error)
        return cached

    def fetch(name: str, revision: str | None) -> Path:
        with _explain_errors():
            path = huggingface_hub.hf_hub_download(repository, name, revision=revision)
        return Path(str(path)).parent

    names = [x.rfilename for x in found.siblings or () if "/" not in x.rfilename]
    if not (first := next((name for name in _CONFIGS if name in names), None)):
        raise UserError("the repository has no config.json; download its file, and name that.")
    folder = fetch(first, revision or None)  # The cache now knows the revision's commit.
    for name in names:
        if name.endswith("config.json"):
            fetch(name, folder.name)
    check(folder)
    if not (files := weight_files(names, lambda name: fetch(name, folder.name) / name)):
        raise UserError("the repository has no model.safetensors or pytorch_model.bin.")
    for name in [*files, *{"tokenizer.json"}.intersection(names)]:  # CLIP and SigLIP have one.
        fetch(name, folder.name)
    return folder


def cached_revision(address: str) -> tuple[str, str] | None:
    """Returns the repository and the commit that an address was last fetched as, if it was."""
    repository, _, revision = address.removeprefix("hf://").strip("/").partition("@")
    folder = _cached_folder(repository, revision or None)
    return (repository, folder.name) if folder else None


def _cached_folder(repository: str, revision: str | None) -> Path | None:
    for name in _CONFIGS:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(path, str):
            folder = Path(path).parent
            if weight_files(file_names(folder), folder.joinpath):
                return folder
    return None


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    """Turns the errors of the hub's client into `UserError`s that say what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(f"it is gated; accept its terms on the hub, then {_LOG_IN}.") from error
    except errors.RepositoryNotFoundError as error:
        raise _UnreachableError(
            f"it was not found on the hub; check the name or, if it is private, {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError("that revision was not found on the hub.") from error
    except errors.HFValidationError as error:
        raise UserError(f"the hub's addresses are hf://OWNER/NAME[@REVISION] ({error})") from error
    except Exception as error:  # The client's other errors have no common base.
        raise _UnreachableError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so the hub is offline."
    if isinstance(error, errors.HfHubHTTPError):
        said = error.server_message or error.response.reason_phrase
        return f"the hub answered {error.response.status_code} ({said})."
    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    if isinstance(error, OSError):  # Such as a full disk.
        return f"the download failed ({cause})."
    return f"the hub can't be reached, or this machine is offline ({cause})."
