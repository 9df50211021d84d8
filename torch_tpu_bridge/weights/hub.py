"""Asks the hub once whether it can serve a model, since each read would otherwise retry for twenty seconds."""

from typing import NamedTuple

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ..errors import CheckpointError

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class HubStatus(NamedTuple):
    """The hub's answer about one model.

    `fault` is what to say if a file then turns out to be missing. With `cache_only`, the hub is not asked again.
    """

    fault: str | None = None
    cache_only: bool = False


def ask(name: str, revision: str | None, token: bool | str | None = None, cache_dir: str | None = None) -> HubStatus:
    """Request the metadata of the model's `config.json`, with no retry."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), token=token)
    except HFValidationError:
        advice = "Check the path, or give a hub name, as owner/model."
        raise CheckpointError(f"There is no model folder at {name}. {advice}") from None
    except EntryNotFoundError:
        return HubStatus()
    except Exception as error:  # the HTTP library has its own
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
        timed_out = type(error).__name__ == "ReadTimeout"  # httpx's or httpx2's, by the release of huggingface_hub
        busy = status == 429 or status >= 500 or timed_out
        cached = isinstance(try_to_load_from_cache(name, "config.json", cache_dir, revision), str)
        return HubStatus(_fault(error, status, name, revision), cache_only=cached or not busy)
    return HubStatus()


def _fault(error: Exception, status: int, name: str, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms on its page on the hub, and then {_LOG_IN}."
    if isinstance(error, RepositoryNotFoundError):
        return f"{name} is neither a folder here nor a model on the hub. Check the name. If it is private, {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
    if status:
        state = f"answers with HTTP {status}"
        cure = f"Check your access, and {_LOG_IN}" if status in (401, 403) else "Try later"
    else:
        state = f"is offline ({str(error).rstrip('.')})"
        cure = "Go online"
    return (
        f"{name} is not a folder or wholly in the cache, and the hub {state}. "
        f"{cure}, or give a folder made elsewhere by `hf download {name} --local-dir FOLDER`."
    )
