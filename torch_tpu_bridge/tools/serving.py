"""The tools' access to vLLM's model classes, so that they examine the model that `vllm serve` would run."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ..runtime.factory import VllmClass


@contextmanager
def vllm_class_if_installed(max_model_len: int | None) -> Iterator[VllmClass | None]:
    """What the model factory takes to consider vLLM's class, or None where there is no vLLM."""
    if not find_spec("vllm"):
        yield None
        return
    from ..vllm_plugin.models.standalone import vllms_class

    with vllms_class(max_model_len) as build:
        yield build
