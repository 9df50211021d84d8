"""The bytes that the matmul kernels move in one layer of a decode step, beside those of the checkpoint's weights.

    python benchmarks/bytes_moved.py [--tpu v6e] [--tokens 1 16] [--tensor-parallel 1] [--models NAME ...]

The kernels are built for that chip and run in Pallas's interpreter, which counts every DMA between HBM and VMEM, with
its padding to tiles: values, scales, zeros, biases, rows and results. What XLA moves around the kernels is not counted.
Weights are stored as a loaded model's are, and tokens choose their experts at random. "packed" is one device's share
of the checkpoint's own values, scales and zeros, for the linear layers or for the experts that were chosen.
"""

import argparse
import math
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.kernels.arrays import LANES, round_up
from torch_tpu_bridge.kernels.grouped_matmul import expert_mlp
from torch_tpu_bridge.kernels.matmul.columns import Matrices
from torch_tpu_bridge.kernels.matmul.dense import quantized_matmul
from torch_tpu_bridge.kernels.matmul.experts import ExpertLayers
from torch_tpu_bridge.parallel.layout import even
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.parallel.placement import Placement
from torch_tpu_bridge.tools.bench.matrices import swiglu
from torch_tpu_bridge.weights.quantization.formats import FP8, MXFP4
from torch_tpu_bridge.weights.quantization.host import Encoding
from torch_tpu_bridge.weights.quantization.placement import QuantizedPlacement

DTYPE = jax.numpy.dtype("bfloat16")
ROWS, COLUMNS = -2, -1  # the axis of `[in, out]` that tensor parallelism partitions


class Layer(NamedTuple):
    """A layer's quantized matrices. `bits` is what the checkpoint spends on a weight, with its scales and zeros."""

    encoding: Encoding
    bits: float
    hidden: int
    linears: tuple[tuple[int, int], ...] = ()  # the width of each, and its partitioned axis
    experts: int = 0
    chosen: int = 0
    width: int = 0
    interleaved: bool = False


_ATTENTION = (4096, COLUMNS), (4096, ROWS)
LAYERS = {
    "Qwen3-30B-A3B-FP8": Layer(
        FP8._replace(group=128), 8 + 16 / 128**2, 2048, (*_ATTENTION, *[(512, COLUMNS)] * 2), 128, 8, 768
    ),
    "gpt-oss-20b": Layer(MXFP4, 4 + 8 / 32, 2880, (), 32, 4, 2880, interleaved=True),
    "Llama-3-8B-AWQ": Layer(
        Encoding("int4", 128, zeros=True, scale_dtype="float16"),
        4 + (16 + 4) / 128,
        4096,
        (*_ATTENTION, *[(1024, COLUMNS), (14336, COLUMNS)] * 2, (14336, ROWS)),
    ),
}


def count_dmas(chip: str, kernel: Callable[..., Any], *arguments: Any) -> int:
    """The bytes of all the blocks that a call fetches and stores. A DMA stops at the last tile of its array."""
    moved = []
    ends: dict[tuple[int, ...], tuple[int, ...]] = {}  # by the shape to which the interpreter pads an array
    pad = interpreter.interpret_utils.pad_to_block_dimension

    def record_shape(array: Any, *rest: Any) -> Any:
        padded = pad(array, *rest)
        ends[padded.shape] = max(array.shape, ends.get(padded.shape, ()))
        return padded

    def count(window: Any, shape: tuple[int, ...], block: np.ndarray) -> None:
        pairs = zip(window.indices[-2:], shape[-2:], strict=True)
        rows, columns = (min(axis.size, end - int(axis.start)) for axis, end in pairs)
        bits = jax.dtypes.itemsize_bits(block.dtype)
        tile = min(max(1 << (rows - 1).bit_length(), 32 // bits), 8 * 32 // bits)
        moved.append(round_up(rows, tile) * round_up(columns, LANES) * bits // 8)

    def get(*args: Any, get: Any = interpreter.get, **options: Any) -> Any:
        token, block = get(*args, **options)
        if "input_name" in options:
            count(args[5][0], ends[args[5][0].shape], block)
        return token, block

    def store(*args: Any, store: Any = interpreter.store, **options: Any) -> Any:
        if "output_name" in options:
            count(args[5][0], args[5][0].shape, args[6])
        return store(*args, **options)

    cores = 1 + CHIPS[chip].megacore
    mesh = AbstractMesh((1,), ("model",), abstract_device=AbstractDevice(CHIPS[chip].kind, cores, "cpu"))
    with (
        mock.patch.multiple(interpreter, get=get, store=store),
        mock.patch.object(interpreter.interpret_utils, "pad_to_block_dimension", record_shape),
        jax.sharding.use_abstract_mesh(mesh),
        pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(num_cores_or_threads=cores)),
    ):
        lowered = jax.jit(lambda *arrays: kernel.__wrapped__(*arrays)).lower(*arguments)  # type: ignore[attr-defined]
        jax.block_until_ready(lowered.compile(device_assignment=(jax.devices()[0],))(*arguments))
    assert moved, "No kernel was called."
    return sum(moved)


def stored(layer: Layer, shape: tuple[int, ...], axis: int, devices: int) -> Any:
    """Zeros in place of the first device's shard of a `[..., in, out]` weight."""
    layout = even(len(shape) + axis, shape[axis], devices)
    placement = QuantizedPlacement(Placement(shape, DTYPE, layout, make_mesh(devices)), layer.encoding, -2, False, True)
    return jax.tree.map(lambda x: np.zeros(x.sharding.shard_shape(x.shape), x.dtype), placement.abstract)


def linear_bytes(layer: Layer, tokens: int, chip: str, devices: int = 1) -> tuple[int, float]:
    """What the layer's linear layers move, and their packed bytes."""
    moved = 0
    for (width, axis), count in Counter(layer.linears).items():
        matrix = stored(layer, (width, layer.hidden) if axis == ROWS else (layer.hidden, width), axis, devices)
        moved += count * count_dmas(chip, quantized_matmul, np.zeros((tokens, matrix.shape[0]), DTYPE), matrix)
    return moved, sum(width for width, _ in layer.linears) * layer.hidden * layer.bits / 8 / devices


def expert_bytes(layer: Layer, tokens: int, chip: str, devices: int = 1) -> tuple[int, float]:
    """What the layer's experts move, and the packed bytes of those that were chosen."""
    rng = np.random.default_rng(0)
    choices = np.stack([rng.permutation(layer.experts)[: layer.chosen] for _ in range(tokens)]).astype(np.int32)
    up = stored(layer, (layer.experts, layer.hidden, 2 * layer.width), COLUMNS, devices)
    down = stored(layer, (layer.experts, layer.width, layer.hidden), ROWS, devices)
    biases: Any = (np.zeros((layer.experts, up.shape[-1]), DTYPE),) * layer.interleaved
    activation = swiglu(down.shape[-2], DTYPE.name, layer.interleaved)
    experts = ExpertLayers(Matrices(down, None, True), (Matrices(up, None, True),), biases, activation)
    x = np.zeros((tokens, layer.hidden), DTYPE)
    moved = count_dmas(chip, expert_mlp, x, experts, choices, np.ones(choices.shape, DTYPE))
    return moved, math.prod([len(np.unique(choices)), 3, layer.hidden, layer.width, layer.bits]) / 8 / devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tpu", choices=CHIPS, default="v6e")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--models", choices=LAYERS, nargs="+", default=[*LAYERS])
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(options.tensor_parallel, 8))
    print(f"{'model':<20}{'weights':<9}{'tokens':>7}{'moved, MB':>11}{'packed, MB':>12}{'ratio':>7}")
    for name in options.models:
        layer = LAYERS[name]
        parts = [("experts", expert_bytes)] * bool(layer.experts) + [("linear", linear_bytes)] * bool(layer.linears)
        for part, measure in parts:
            for tokens in options.tokens:
                moved, packed = measure(layer, tokens, options.tpu, options.tensor_parallel)
                figures = f"{moved / 1e6:>11.2f}{packed / 1e6:>12.2f}{moved / packed:>7.3f}"
                print(f"{name:<20}{part:<9}{tokens:>7}{figures}", flush=True)


if __name__ == "__main__":
    main()
