"""The registry of users' Flax classes, by the architecture that each overrides."""

import inspect
from functools import cache
from importlib import metadata
from importlib.util import find_spec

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
    """The classes that installed packages declare as entry points."""
    found = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            found[entry.name] = _checked(entry.load())
        except Exception as error:  # an import may raise anything
            raise InputError(f"The override {entry.name} = {entry.value} cannot be used. {cause_of(error)}.") from error
    return found


def _checked(flax_class: object) -> type:
    """Return the class, or raise with all the ways in which it misses an override's interface."""
    if not inspect.isclass(flax_class):
        raise TypeError(f"An override must be a class, not {flax_class!r}.")
    if not find_spec("flax"):
        raise UnsupportedError(f"{NO_FLAX}.")
    from flax import nnx

    faults = [] if issubclass(flax_class, nnx.Module) else ["it is not a subclass of flax.nnx.Module"]
    for method, names in _PARAMETERS.items():
        faults += _signature_faults(flax_class, method, names)
    if faults:
        raise TypeError(f"{flax_class.__name__} cannot be an override: {'; '.join(faults)}.")
    return flax_class


def _signature_faults(flax_class: type, method: str, names: tuple[str, ...]) -> list[str]:
    """Why the method cannot be called with just the keyword arguments `names`."""
    definitions = (vars(base)[method] for base in flax_class.__mro__[:-1] if method in vars(base))
    function = next(definitions, lambda self: None)
    _, *parameters = inspect.signature(function).parameters.values()
    keywords = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    faults = []
    if missing := [name for name in names if name not in keywords]:
        faults.append(f"its {method} lacks the parameter {', '.join(missing)}")
    if unexpected := [name for name in required if name not in names]:
        faults.append(f"its {method} needs {', '.join(unexpected)}, which it will not be given")
    return faults
