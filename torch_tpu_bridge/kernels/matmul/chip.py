"""What the matmul kernels need to know of the chip that they are built for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..arrays import LANES

_SMALLEST_VMEM = 16 * 2**20


class MatmulTarget(NamedTuple):
    """A TPU, or Pallas's interpreter in place of one.

    Attributes:
        vmem: Each core's, in bytes.
        cores: How many cores share a grid.
        mxu: The columns of a matrix unit.
        multiplies: Whether the matrix unit takes a left and a right operand of these types as they are.
        interpret: These kernels start no DMA of their own, so Pallas's plain interpreter serves, which is the faster.
    """

    generation: int
    vmem: int
    cores: int
    mxu: int
    multiplies: Callable[[DTypeLike, DTypeLike], bool]
    interpret: bool

    @staticmethod
    def current() -> "MatmulTarget":
        """The current mesh's target. The interpreter stands for the least chip that has an int8 matrix unit."""
        if not pltpu.is_tpu_device():
            return MatmulTarget(5, _SMALLEST_VMEM, 1, LANES, _are_int8, True)
        chip = pltpu.get_tpu_info()
        sizes = chip.vmem_capacity_bytes, chip.num_cores, chip.mxu_column_size
        return MatmulTarget(chip.generation, *sizes, chip.is_matmul_supported, False)

    @property
    def budget(self) -> int:
        """The bytes that a kernel's buffers may take. The rest of its limit is for the compiler's spills."""
        return self.vmem * 11 // 16

    def options(self, name: str, *semantics: Any) -> dict[str, Any]:
        """Arguments for `pallas_call`."""
        params = pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=self.vmem * 7 // 8)
        return {"name": name, "interpret": self.interpret, "compiler_params": params}


def can_call_mosaic(dtype: DTypeLike) -> bool:
    """Whether a kernel can take activations of this type here. XLA cannot partition a Mosaic call."""
    mesh = jax.sharding.get_abstract_mesh()
    return dtype in (jnp.bfloat16, jnp.float32) and (mesh.size <= 1 or mesh.are_all_axes_manual)


def _are_int8(left: DTypeLike, right: DTypeLike) -> bool:
    return left == right == jnp.int8
