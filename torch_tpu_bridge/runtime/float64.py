"""Says what becomes of float64 on a TPU, which has no hardware for it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from ..blame import PACKAGE
from ..compiler.ir import Program
from ..errors import UnsupportedError

_WIDE = np.dtype(np.float64), np.dtype(np.complex128)
_WAY_OUT = "Use float32 there, or run it on the CPU with JAX_PLATFORMS=cpu."


def warn_of_float64(name: str, program: Program) -> None:
    """Warn if float64 holds anything that depends on an input or a weight, or is returned.

    A table that is computed from constants and then narrowed, as RoPE's often is, loses nothing that matters.
    """
    variable = set(program.inputs)
    outputs = set(program.outputs)
    for node in program.nodes:
        if not variable.isdisjoint(node.inputs):
            variable.update(node.outputs)
        if any(x.dtype in _WIDE and (x in variable or x in outputs) for x in (*node.inputs, *node.outputs)):
            warnings.warn(
                f"{name} computes in float64 ({node.place}). A TPU emulates that with pairs of float32, which have "
                f"fewer digits and only float32's range, so the results are not PyTorch's. {_WAY_OUT}",
                skip_file_prefixes=(PACKAGE,),
            )
            return


@contextmanager
def naming_64_bit_refusals() -> Iterator[None]:
    """Within this, the compiler's refusal of an operation that it cannot emulate becomes an `UnsupportedError`."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not any(sign in str(error) for sign in ("X64 element types", "C128 is not supported")):
            raise
        cause = str(error).splitlines()[0]
        raise UnsupportedError(f"A TPU cannot do one of the module's 64-bit operations. {_WAY_OUT} {cause}") from error
