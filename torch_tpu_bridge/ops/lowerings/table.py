"""The table of our lowerings, the list of torchax's that we trust, and helpers that lowerings share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch._ops import OpOverload, OpOverloadPacket

from ...compat import import_torchax

aten: Any = torch.ops.aten
type Lowering = Callable[..., Any]
type Args = Sequence[Any]
type Kwargs = dict[str, Any]


class LoweringTable(dict[OpOverload | OpOverloadPacket, Lowering]):
    """A table of functions, keyed by one overload of an operator or by all. Calling it gives a decorator to add one."""

    def __call__[F: Lowering](self, *ops: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.update(dict.fromkeys(ops, function))
            return function

        return register

    def find(self, op: OpOverload) -> Lowering | None:
        return self.get(op) or self.get(op.overloadpacket)


lowers = LoweringTable()

# Many of torchax's lowerings ignore an argument or mean something else, so one is used only if it is named here.
# `sweeps/operators.py` holds these to eager PyTorch.
_TRUSTED = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor frexp hypot
    log log10 log1p log2 logaddexp logaddexp2 nextafter reciprocal relu round rsqrt sigmoid signbit silu sin sinh sqrt
    tan tanh trunc leaky_relu clamp clamp_min fmax fmin maximum minimum remainder gcd lcm where
    eq ge gt le lt ne isinf isnan logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__
    i0 igamma igammac special_i0e special_i1 special_i1e special_ndtri _conj_physical polar
    special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_modified_bessel_i0
    special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
    argmax argmin max min _softmax _log_softmax dot
    cat stack constant_pad_nd expand flip permute repeat t transpose unsqueeze diagonal view_as_real view_as_complex
    _fft_c2c _fft_r2c linalg_matrix_exp linalg_householder_product
""".split()  # noqa: SIM905
_TORCHAX = import_torchax().ops.ops_registry.all_aten_ops


def torchax_lowering(op: OpOverload) -> Lowering | None:
    entry = _TORCHAX.get(op) or _TORCHAX.get(op.overloadpacket)
    return entry.func if entry and op.overloadpacket.__name__ in _TRUSTED else None


def widen(x: Array) -> Array:
    """Promote to at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def per_axis(option: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """An option such as a stride for each of `rank` axes. One value stands for all."""
    values = (option,) if isinstance(option, int) else tuple(option)
    return values * rank if len(values) == 1 else values
