"""Chooses whose model code runs, from an argument or `MODEL_IMPL_TYPE`, our one environment variable."""

import os

from .errors import InputError

_IMPLS = "vllm", "auto", "transformers", "flax_nnx"


def chosen_impl(given: str | None = None) -> str:
    """The implementation that is `given`, or else the environment's. "auto" and the default are both "vllm"."""
    impl = given or os.environ.get("MODEL_IMPL_TYPE") or "vllm"
    if impl not in _IMPLS:
        name = "impl" if given else "MODEL_IMPL_TYPE"
        raise InputError(f"{name} is {impl!r}, but it must be one of {', '.join(_IMPLS)}.")
    return "vllm" if impl == "auto" else impl
