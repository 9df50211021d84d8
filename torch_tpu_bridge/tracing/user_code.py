"""Finds the code in a Transformers model that its user has brought, which the paged route may not stand in for."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attributes import configs

# vLLM wraps the `__call__` of those of Transformers' classes that it has run.
_LIBRARIES = {*sys.stdlib_module_names, "kernels", "peft", "torch", "torch_tpu_bridge", "transformers", "vllm"}
_EAGER_ATTENTION = "eager_attention_forward", "repeat_kv"  # in each of Transformers' modeling files
_ATTENTION_TABLES = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS


def user_attention_or_experts(root: torch.nn.Module) -> str | None:
    """The name of a user's function that the model would call where the paged route has primitives of its own."""
    functions: list[Any] = []
    for config in configs(root):
        functions += [table.get(config._attn_implementation) for table in _ATTENTION_TABLES]
        functions.append(ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation))
    for home in {kind.__module__ for kind in _classes(root)}:
        if home.startswith("transformers.models."):
            functions += [getattr(sys.modules[home], name, None) for name in _EAGER_ATTENTION]
    return next((_name(function) for function in functions if function and _is_users(function)), None)


def user_method(root: torch.nn.Module) -> str | None:
    """The name of a method that a user has given one of the model's layers, or one of their classes."""
    methods = [x for kind in _classes(root) for name, x in vars(kind).items() if name != "__init__"]
    methods += [x for part in root.modules() for x in vars(part).values() if callable(x)]
    functions = (x for x in methods if inspect.isfunction(x) or inspect.ismethod(x) or isinstance(x, partial))
    return next((_name(function) for function in functions if _is_users(function)), None)


def unbound_forward(root: torch.nn.Module) -> str | None:
    """The path of a layer whose `forward` has been set to a plain function. In a copy, it would call the original."""
    patched = (path for path, part in root.named_modules() if inspect.isfunction(vars(part).get("forward")))
    return next((path or type(root).__name__ for path in patched), None)


def _classes(root: torch.nn.Module) -> set[type]:
    return {base for kind in set(map(type, root.modules())) for base in kind.__mro__} - {*torch.nn.Module.__mro__}


def _is_users(function: Any) -> bool:
    return any(home.partition(".")[0] not in _LIBRARIES for home in _homes(function))


def _homes(function: Any) -> Iterator[str]:
    """The modules that define it and all that it wraps. `functools.wraps` would disguise its `__module__`."""
    while function is not None:
        if inspect.isfunction(function):
            yield function.__globals__.get("__name__", "")
        elif not isinstance(function, partial) and not inspect.ismethod(function):
            yield getattr(function, "__module__", None) or "builtins"
        inner = (getattr(function, name, None) for name in ("__func__", "func", "__wrapped__"))
        function = next((each for each in inner if each is not None), None)


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", function))
