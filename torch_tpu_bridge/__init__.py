"""Run unmodified PyTorch models on TPUs.

import torch_tpu_bridge as ttb

model = ttb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
model.generate("The capital of France is", max_new_tokens=16, temperature=0)[0].text
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BridgeError, CheckpointError, InputError, UnsupportedError

if TYPE_CHECKING:
    from .api.compiled import compile
    from .api.load import load
    from .api.model import Model
    from .api.request import Completion
    from .api.to_jax import to_jax
    from .api.torchax import enable_torchax
    from .overrides.inputs import AttentionMetadata, KVCaches
    from .overrides.registry import register_model
    from .tools.compatibility import Compatibility, is_backend_compatible
    from .tools.plan import plan
    from .tools.plan_report import Plan

__all__ = [
    "AttentionMetadata",
    "BridgeError",
    "CheckpointError",
    "Compatibility",
    "Completion",
    "InputError",
    "KVCaches",
    "Model",
    "Plan",
    "UnsupportedError",
    "compile",
    "enable_torchax",
    "is_backend_compatible",
    "load",
    "plan",
    "register_model",
    "to_jax",
]

# Importing PyTorch and JAX takes seconds, so each name is fetched at its first use.
_HOMES = {
    "Compatibility": ".tools.compatibility",
    "is_backend_compatible": ".tools.compatibility",
    "compile": ".api.compiled",
    "Completion": ".api.request",
    "Model": ".api.model",
    "load": ".api.load",
    "to_jax": ".api.to_jax",
    "enable_torchax": ".api.torchax",
    "AttentionMetadata": ".overrides.inputs",
    "KVCaches": ".overrides.inputs",
    "register_model": ".overrides.registry",
    "Plan": ".tools.plan_report",
    "plan": ".tools.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat import without_torchax_modes

    with without_torchax_modes():  # torchvision, which Transformers imports, cannot be imported under them
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
