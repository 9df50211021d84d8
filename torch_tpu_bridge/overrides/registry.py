"""Which Flax class stands in for which architecture."""

import inspect
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from ..errors import InputError, UnsupportedError, cause_of, extra

ENTRY_POINTS = "torch_tpu_bridge.models"
NO_FLAX = f"Flax overrides need Flax. {extra('flax')}"
_PARAMETERS = {"__init__": ("config", "rngs"), "__call__": ("kv_caches", "input_ids", "attention_metadata")}
_registered: dict[str, type] = {}


def register_model(architecture: str, flax_class: type) -> None:
    """Run checkpoints whose config names `architecture` as `flax_class`, whenever `impl` is "flax_nnx".

    It is an `nnx.Module`, built as `flax_class(config=..., rngs=...)`. Its `__call__` takes `kv_caches`, `input_ids`
    and `attention_metadata`, and returns each token's logits. docs/overrides.md says more.
    """
    if not isinstance(architecture, str) or not architecture:
        raise TypeError(f'The architecture must be a name like "LlamaForCausalLM", not {architecture!r}.')
    _registered[architecture] = _checked(flax_class)


def registered() -> dict[str, type]:
    """Users' classes. Those of `register_model` take the place of those that packages declare."""
    return _declared() | _registered


@cache
def _declared() -> dict[str, type]:
    found = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            found[entry.name] = _checked(entry.load())
        except Exception as error:  # an import may raise anything
            raise InputError(f"The override {entry.name} = {entry.value} cannot be used. {cause_of(error)}.") from error
    return found


def _checked(kind: Any) -> type:
    if not inspect.isclass(kind):
        raise TypeError(f"An override must be a class, not {kind!r}.")
    if not find_spec("flax"):
        raise UnsupportedError(f"{NO_FLAX}.")
    from flax import nnx

    faults = [] if issubclass(kind, nnx.Module) else ["it is not a subclass of flax.nnx.Module"]
    for method, names in _PARAMETERS.items():
        own = next((vars(base)[method] for base in kind.__mro__[:-1] if method in vars(base)), lambda self: None)
        _, *parameters = inspect.signature(own).parameters.values()
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if missing := [name for name in names if name not in named]:
            faults.append(f"its {method} lacks the parameter {', '.join(missing)}")
        needed = [
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if extra := [name for name in needed if name not in names]:
            faults.append(f"its {method} needs {', '.join(extra)}, which it will not be given")
    if faults:
        raise TypeError(f"{kind.__name__} cannot be an override: {'; '.join(faults)}.")
    return kind
