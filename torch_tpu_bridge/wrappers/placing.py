"""Decides how each of a model's weights is stored on the mesh. Nothing is allocated yet."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..compiler.cpu_matmul import is_large_matrix
from ..compiler.graph import WeightSpec
from ..compiler.matmuls import MatmulUse, layer_number
from ..kernels.arrays import LANES, stored_transposed
from ..parallel.layout import local_shape
from ..parallel.mesh import stages_of
from ..parallel.placement import Placement, TablePlacement
from ..tracing.named_weights import NamedWeights
from ..weights.quantization.host import Encoding
from ..weights.quantization.placement import QuantizedPlacement
from ..weights.quantization.scheme import Quantization
from ..weights.store import ParamStore, WeightPlacement
from .options import CompileOptions


class WeightFormats:
    """Which of a module's matrices are quantized: those that its checkpoint has `saved` so, or else as was asked."""

    def __init__(self, weights: NamedWeights, asked: Quantization) -> None:
        self.saved = asked.saved(weights.module) if asked.saved else None
        self._tensors = weights.tensors
        self._asked = asked

    def encoding(self, name: str, use: MatmulUse) -> Encoding | None:
        if not self._asked.weights:
            return None
        if self.saved is not None:
            return self.saved.get(name)
        tensor = self._tensors[name]
        trained = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        return self._asked.encoding(name, tensor.ndim, use) if trained else None


def place_weights(
    specs: Mapping[str, WeightSpec], stacks: Sequence[Sequence[str]], weights: NamedWeights, options: CompileOptions
) -> ParamStore:
    """An empty store for the weights that a compiled program reads."""
    placements: dict[str, WeightPlacement] = {}
    stacks = stacks if options.stack_weights else []
    stacked = {name for stack in stacks for name in stack}
    for_tpu = options.compiler.platform == "tpu" or options.attention == "pallas"
    for name, spec in specs.items():
        plain = Placement(spec.shape, np.dtype(spec.dtype), spec.layout, options.compiler.mesh)
        placements[name] = plain
        if spec.quantization:
            encoding, axis, tiled = spec.quantization
            int8_inputs = options.quantization.int8_inputs and encoding == Encoding("int8")
            placements[name] = QuantizedPlacement(plain, encoding, axis, int8_inputs, tiled)
        elif for_tpu and name not in stacked and _needs_padding(spec):
            placements[name] = TablePlacement(plain)
    if options.compiler.platform == "cpu" and not for_tpu and stages_of(options.compiler.mesh) == 1:
        stacks = [stack for stack in stacks if not _stays_unstacked(specs[stack[0]])]
    if options.quantization.weights:
        _warn_if_mostly_unquantized(specs, weights)
    return ParamStore(placements, stacks, options.compiler)


def _stays_unstacked(spec: WeightSpec) -> bool:
    """Whether a CPU is better off with an array for each of a loop's weights like this. See `cpu_matmul`."""
    return not spec.quantization and not spec.is_table and is_large_matrix(local_shape(spec.shape, spec.layout))


def _needs_padding(spec: WeightSpec) -> bool:
    """Whether it is a table of which each device has whole rows, and which a TPU would store transposed."""
    if not spec.is_table or len(spec.shape) != 2 or (spec.layout and spec.layout.axis == 1):
        return False
    return spec.shape[1] % LANES != 0 and stored_transposed(*local_shape(spec.shape, spec.layout))


def _warn_if_mostly_unquantized(specs: Mapping[str, WeightSpec], weights: NamedWeights) -> None:
    in_layers = [name for name in specs if name in weights.tensors and layer_number(name) is not None]
    sizes = {name: weights.tensors[name].numel() for name in in_layers}
    plain = {name: size for name, size in sizes.items() if not specs[name].quantization}
    if sum(plain.values()) > sum(sizes.values()) / 2:
        largest = max(plain, key=plain.__getitem__)
        warnings.warn(f"Most of the layers' weights, such as {largest}, are not held quantized.", stacklevel=2)
