"""`to_jax`: a module as a pure JAX function of its weights."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ..compat import without_torchax_modes
from ..errors import InputError, UnsupportedError
from ..ops.jax_calls import torch_dtype
from ..ops.random import SEED
from ..ops.tensor import jax_dtype, to_numpy
from ..ops.vjp import is_differentiable
from ..runtime.pure_call import PureCall
from ..runtime.torchax_tensors import is_torchax
from ..tracing.call import Source, TracedCall
from ..tracing.joint import SEED_NAME, trace_joint
from ..tracing.named_weights import NamedWeights
from ..tracing.snapshot import SavedState
from ..tracing.structure import Objects, Skeleton, leaves
from .compiled import check_traceable
from .pytrees import register_classes


def to_jax(module: torch.nn.Module) -> tuple[dict[str, Array], Callable[..., Any]]:
    """`(params, apply)`: a module's weights as JAX arrays, and a pure function `apply(params, *args, **kwargs)`.

    `apply` takes and returns what the module does, with JAX arrays for tensors. It works under `jax.jit`, `grad`,
    `vmap` and `export`, and its gradients are PyTorch's. It is the module as it is now, in its training mode and with
    its frozen parameters. A module that draws random numbers needs the keyword `rng_key`, a JAX key.

    `params` go by their names in `state_dict`. A tied weight has only its first name. Integer buffers are left out,
    since `jax.grad` refuses them.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"to_jax takes a torch.nn.Module, not {type(module).__name__}.")
    check_traceable(module)
    with without_torchax_modes():
        function = _PureModule(getattr(module, "_uncompiled", module))
        params = {name: jnp.asarray(_values(name, tensor)) for name, tensor in function.params.items()}

    def apply(params: Mapping[str, Array], /, *args: Any, rng_key: Array | None = None, **kwargs: Any) -> Any:
        with without_torchax_modes():
            return function(params, args, kwargs, rng_key)

    return params, apply


class _PureModule:
    """A module as it was at one moment, and its traced calls."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._state = SavedState(module, with_configs=True)
        weights = NamedWeights(module, {})
        self._weights = weights
        self._saved_names = {name: weights.names[name] for name in module.state_dict() if name in weights.names}
        self.params = {name: x for name, x in weights.tensors.items() if name in self._saved_names.values()}
        self.params = {name: x for name, x in self.params.items() if is_differentiable(x) or _is_parameter(x)}
        self._constants = {name: _values(name, x) for name, x in weights.tensors.items() if name not in self.params}
        self._trainable = {name for name, x in self.params.items() if x.requires_grad}
        self._calls: dict[Any, PureCall] = {}

    def __call__(self, params: Mapping[str, Array], args: Any, kwargs: Any, key: Array | None) -> Any:
        inputs: dict[Source, Any] = dict([*self._constants.items(), *self._checked(params).items()])
        register_classes(Objects().describe((args, kwargs)))
        objects = Objects()
        arrays: dict[int, Array] = {}
        given = objects.describe(_with_placeholders((args, kwargs), arrays))
        inputs |= {leaf.number: arrays[id(objects.known[leaf.number])] for leaf in leaves(given)}
        x64 = jax.enable_x64.value
        if (given, x64) not in self._calls:
            self._calls[given, x64] = PureCall(self._tracer(given), given, self._trainable)
            register_classes(self._calls[given, x64].traced.after)
            self._warn_of_writes(given, self._calls[given, x64].traced)
        call = self._calls[given, x64]
        if key is None and call.is_random:
            raise UnsupportedError(
                f"{type(self._module).__name__} draws random numbers, as dropout does in training mode. Pass "
                "rng_key=jax.random.key(...) to apply, or call the module's eval() before to_jax."
            )
        inputs[SEED_NAME] = (
            np.zeros(SEED.shape, SEED.dtype) if key is None else jax.random.bits(key, SEED.shape, SEED.dtype)
        )
        known = {leaf.number: inputs[leaf.number] for leaf in leaves(given)}
        known |= {leaf.number: array for leaf, array in zip(call.traced.made, call(inputs), strict=True)}
        return Objects(known).build(call.traced.after)[1]

    def _warn_of_writes(self, given: Skeleton, call: TracedCall) -> None:
        written = {leaf.number for leaf in call.made} & {leaf.number for leaf in leaves(given)}
        blanks = {leaf.number: torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") for leaf in leaves(call.after)}
        if written or Objects().describe(Objects(blanks).build(call.after)[0]) != given:
            warnings.warn(
                f"{type(self._module).__name__} changes one of its arguments, but apply is pure and leaves yours as "
                "they are. If that is a cache, go on with the one in the result.",
                stacklevel=4,
            )

    def _tracer(self, given: Skeleton) -> Callable[[Sequence[Source]], TracedCall]:
        """A function that traces the call under the settings of this moment.

        JAX may ask for a derivative long after the call, and under other settings.
        """
        x64 = jax.enable_x64.value

        def trace(sources: Sequence[Source]) -> TracedCall:
            with (
                self._state.restored(),
                without_torchax_modes(),
                jax.enable_x64(x64),
                torch.autocast("cpu", enabled=False),
                torch.inference_mode(False),
                torch.set_grad_enabled(bool(sources)),
            ):
                call = trace_joint(sources, self._module, self._weights, given)
                written = [f"{type(part).__name__}.{name}" for (part, name), _ in call.buffers if name in part._buffers]
            if written:
                raise UnsupportedError(
                    f"The module writes to {written[0]}, which a pure function cannot do. If that is batch norm, call "
                    "its eval() before to_jax."
                )
            return call

        return trace

    def _checked(self, params: Mapping[str, Array]) -> dict[str, Array]:
        """`params` as a dict. It raises unless they have the names, shapes and types of the module's weights."""
        if not isinstance(params, Mapping):
            raise InputError(f"The first argument of apply is the dict of params, not {type(params).__name__}.")
        if missing := [name for name in self.params if name not in params]:
            raise InputError(f"params lacks {len(missing)} of the module's weights, such as {missing[0]}.")
        if unknown := [name for name in params if name not in self.params]:
            tied = self._saved_names.get(unknown[0], unknown[0])
            hint = f" It is tied to {tied}." if tied != unknown[0] else ""
            raise InputError(f"params has {unknown[0]}, which is not among those that to_jax returned.{hint}")
        for name, tensor in self.params.items():
            if not isinstance(params[name], Array | np.ndarray):
                raise InputError(f"params[{name!r}] is a {type(params[name]).__name__}, and not an array.")
            if params[name].shape != tensor.shape:
                raise InputError(f"params[{name!r}] has shape {params[name].shape}, and not {tuple(tensor.shape)}.")
            if jax.dtypes.canonicalize_dtype(params[name].dtype) != jax_dtype(tensor.dtype):
                raise InputError(
                    f"params[{name!r}] is {params[name].dtype}, but the module's weight is {tensor.dtype}. Cast the "
                    "module before to_jax, or the params back before apply."
                )
        return dict(params)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _values(name: str, tensor: Any) -> Array | np.ndarray:
    """A tensor's values as an array. It is a copy, since a CPU device would share the tensor's memory."""
    if is_torchax(tensor):
        return tensor.jax()
    if tensor.is_meta:
        raise InputError(f"The weight {name} is on the meta device, and so has no values.")
    return to_numpy(tensor.detach().clone())


def _with_placeholders(tree: Any, arrays: dict[int, Array]) -> Any:
    """A copy with a meta tensor for each array, which is added to `arrays` under the tensor's id."""

    def replace(x: Any) -> Any:
        if type(x) is dict:  # JAX would sort its keys
            return {key: _with_placeholders(value, arrays) for key, value in x.items()}
        if isinstance(x, torch.Tensor):
            dtype = x.dtype
            x = _values("given", x)
        elif isinstance(x, Array | np.ndarray):
            narrow = jax.dtypes.canonicalize_dtype(x.dtype)
            if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (x.astype(narrow) != x).any():
                raise UnsupportedError("An array holds integers that do not fit in 32 bits. Turn jax_enable_x64 on.")
            dtype = torch_dtype(narrow, jax.enable_x64.value)
        else:
            return x
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise UnsupportedError(f"A module is traced with fixed shapes, and {x.shape} is symbolic.")
        placeholder = torch.empty(x.shape, dtype=dtype, device="meta")
        arrays[id(placeholder)] = jnp.asarray(x)
        return placeholder

    return jax.tree.map(replace, tree, is_leaf=lambda x: type(x) is dict)
