"""Why a step has no answer for a request, in the form that the scheduler acts on."""

from typing import NamedTuple

from vllm.outputs import RequestError

from ..runtime.sampling import NO_TOKEN
from .request_state import RequestState

_CONSTRAINTS = "allowed_token_ids", "bad_words", "logit_bias", "min_tokens", "structured_outputs"


class Failure(NamedTuple):
    """One request's failure in one step.

    With `evict`, its KV cache may be wrong, so its blocks leave the prefix cache. With `retry`, the fault may not be
    its own, so it is computed again from its first token, and its client is told nothing.
    """

    error: RequestError
    evict: bool = True
    retry: bool = False


def bad_request(message: str, evict: bool = True) -> Failure:
    """A failure that the server answers with HTTP 400."""
    return Failure(RequestError("validation_error", message), evict)


def not_finite(what: str, request: RequestState, drafted: bool = False) -> Failure:
    """NaN or infinity in the model's output, which the server answers with HTTP 500.

    Attention gives a later token of the same step a weight of 0, and 0 * NaN is NaN. So the NaN may have come from a
    draft token, or from what followed a cached prefix in the request that computed it.
    """
    weights = f"its weights and the adapter {request.adapter}" if request.adapter else "its weights"
    message = f"The model computed NaN or infinity in this request's {what}. Check {weights}, or use --dtype float32."
    return Failure(RequestError("not_finite", message), retry=drafted or request.reuses_cache)


def sampling_failure(fault: int, request: RequestState, drafted: bool = False) -> Failure:
    """The failure for a `fault` that the sampler gave in place of a token."""
    constraints = [name for name in _CONSTRAINTS if getattr(request.params, name)]
    if fault != NO_TOKEN or not constraints:
        return not_finite("logits", request, drafted)
    return bad_request(f"No token is left to sample: all are ruled out by {' and '.join(constraints)}.", evict=False)
