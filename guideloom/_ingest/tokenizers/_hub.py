"""A tokenizer's files on the Hugging Face Hub, or in its cache."""

from pathlib import Path

from guideloom._core import require


def definition(name: str) -> bytes:
    """Return a model's tokenizer.json."""
    hub = require("huggingface_hub", "text")
    try:
        return Path(hub.hf_hub_download(name, "tokenizer.json")).read_bytes()
    except Exception as error:
        raise ValueError(
            f"The tokenizer {name!r} is not a file or a folder, and the Hugging Face Hub gave no tokenizer.json "
            f"for it ({_reason(error)}). Check the name, and log in if the model is gated. The built-in one is 'bytes'."
        ) from error


def companion(name: str, file: str) -> bytes | None:
    """Return another file of the model, or None if the Hub says, or has said before, that there is no such file."""
    hub = require("huggingface_hub", "text")
    try:
        return Path(hub.hf_hub_download(name, file)).read_bytes()
    except Exception as error:
        cached = hub.try_to_load_from_cache(name, file)
        if _is_not_found(error) or cached is hub._CACHED_NO_EXIST:
            return None
        raise ValueError(
            f"The Hugging Face Hub could not say whether the tokenizer {name!r} has a {file}, and its cache cannot "
            f"either ({_reason(error.__cause__ or error)}). The end-of-text or the chat template may depend on that "
            "file. Try again when the Hub answers, or give a folder with all of the tokenizer's files as the tokenizer."
        ) from error


def _is_not_found(error: Exception) -> bool:
    errors = require("huggingface_hub.errors", "text")
    if isinstance(error, errors.LocalEntryNotFoundError):
        # The client raises this whenever it falls back on its cache in vain, also after a mirror's bare 404.
        cause = error.__cause__
        return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
    return isinstance(error, errors.EntryNotFoundError)


def _reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
