"""What can be checked of a Pallas kernel with neither a TPU nor its compiler: memory, layouts and races."""

import math
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax._src import tpu_custom_call
from jax.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh
from jaxlib.mlir import ir

from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.kernels.arrays import LANES, round_up

DEFAULT_VMEM_LIMIT = 16 * 2**20  # for a kernel that asks for none, on the chips that give the least
OLD_IR_VERSION = 9  # the newest that jaxlib 0.8.1 reads


@dataclass(frozen=True)
class MosaicKernel:
    """One Pallas call, lowered for `chip`. `memory` has the bytes of its buffers by memory space, without spills.

    Two are equal if the compiler is handed the same `serialized` module for the same chip.
    """

    name: str
    chip: pltpu.TpuInfo
    memory: Counter = field(compare=False)
    vmem_limit: int
    old_ir: str = field(compare=False, repr=False)
    serialized: bytes = field(repr=False)


class LayoutError(AssertionError):
    """Mosaic's layout passes refuse a kernel."""


def on_chip(generation, platform="tpu"):
    """A context in which Pallas takes the device for a TPU of this generation."""
    chip = CHIPS[generation]
    device = AbstractDevice(chip.kind, 1 + chip.megacore, platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("model",), abstract_device=device))


def lower(function, arguments, generation):
    """The kernels that `function` calls on a chip of this generation."""
    with on_chip(generation), recorded_kernels() as kernels:
        jax.jit(lambda *shapes: function(*shapes)).trace(*arguments).lower(lowering_platforms=("tpu",))
    assert kernels, "It calls no Pallas kernel."
    return kernels


@contextmanager
def recorded_kernels():
    """A list that gets every kernel that is lowered for a TPU in this context."""
    configure = tpu_custom_call._lower_to_custom_call_config
    kernels = []

    def record(module, **options):
        main = module.body.operations[0]
        limit = options["vmem_limit_bytes"] or DEFAULT_VMEM_LIMIT
        described = main.name.value, pltpu.get_tpu_info(), _memory(main), limit, _old_ir(module)
        config = configure(module, **options)
        kernels.append(MosaicKernel(*described, config.lowered_module_asm))
        return config

    with mock.patch.object(tpu_custom_call, "_lower_to_custom_call_config", record):
        yield kernels


def _old_ir(module):
    """The module as text that jaxlib 0.8.1 reads. Its locations are lines of the kernel's source."""
    bytecode, *_ = tpu_custom_call._lower_mosaic_module_to_asm(
        module, ir_version=OLD_IR_VERSION, unzip_debug_locations=False
    )
    module.context.allow_unregistered_dialects = True
    old = ir.Module.parse(bytecode, module.context)
    return old.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)


def _memory(main):
    """The bytes of a kernel's prefetched scalars, blocks, scratch and scoped allocations, by memory space."""
    buffers = [argument.type for argument in main.arguments if isinstance(argument.type, ir.MemRefType)]
    if "window_params" in main.attributes:  # the pipeline keeps a second buffer for each block
        blocks = buffers[main.attributes["scalar_prefetch"].value :]
        windows = zip(blocks, main.attributes["window_params"], strict=False)
        buffers += [block for block, window in windows if "synchronous" not in str(window)]

    def visit(operation):
        if operation.name == "memref.alloca":
            buffers.append(operation.result.type)
        return ir.WalkResult.ADVANCE

    main.operation.walk(visit)
    memory = Counter()
    for buffer in buffers:
        if space := re.search("smem|vmem", str(buffer.memory_space)):
            memory[space[0]] += _padded_bytes(buffer, space[0])
    return memory


def _padded_bytes(buffer, space):
    """Rows are padded to whole lanes, and in VMEM their number to whole tiles."""
    bits = buffer.element_type.width
    *leading, rows, columns = 1, 1, *buffer.shape
    if space == "vmem":
        packing = 32 // bits
        tile = min(max(1 << (rows - 1).bit_length(), packing), 8 * packing)
        rows = round_up(rows, tile)
    return math.prod(leading) * rows * round_up(columns, LANES) * bits // 8


def check_memory(kernel):
    """Its buffers fit the chip's SMEM and the VMEM that it asks for, which the chip has."""
    smem = kernel.memory["smem"]
    vmem = kernel.memory["vmem"]
    chip = kernel.chip
    limit = kernel.vmem_limit
    assert smem <= chip.smem_capacity_bytes, f"{kernel.name} needs {smem:,} bytes of SMEM."
    assert vmem <= limit, f"{kernel.name} needs {vmem:,} bytes of VMEM, and its limit is {limit:,}."
    assert limit <= chip.vmem_capacity_bytes, f"{kernel.name} asks for {limit:,} bytes of VMEM, more than the chip has."


def check_layouts(kernel, old_jaxlib):
    """Mosaic's layout passes accept it. `old_jaxlib` is the folder in which jaxlib 0.8.1 is installed."""
    _run_passes(kernel, old_jaxlib)


def lay_out(kernel, old_jaxlib):
    """Its MLIR after those passes, in which an operation acts on one vector register, or is one tile of a matmul."""
    return _run_passes(kernel, old_jaxlib, "--print")


def _run_passes(kernel, old_jaxlib, *flags):
    script = Path(__file__).with_name("mosaic_passes.py")
    command = [sys.executable, script, str(kernel.chip.generation), str(kernel.chip.mxu_column_size), *flags]
    environment = os.environ | {"PYTHONPATH": str(old_jaxlib)}
    passes = subprocess.run(command, input=kernel.old_ir, env=environment, capture_output=True, text=True)
    if passes.returncode:
        raise LayoutError(f"Mosaic's passes refuse {kernel.name}. {passes.stderr[:3000]}")
    return passes.stdout


def check_on_two_cores(function, reference, arguments, tolerance, dma="on_wait"):
    """On the two cores of an interpreted v4, it has no race, and gives what `reference` does, with no NaN.

    Memory that was never written holds NaN. `dma` says when a copy happens: "on_wait", or "eager" as it starts.
    """
    want = jax.jit(reference)(*arguments)
    params = pltpu.InterpretParams(
        detect_races=True,
        on_race="raise",
        num_cores_or_threads=2,
        uninitialized_memory="nan",
        dma_execution_mode=dma,
        vector_clock_size=256,  # two DMAs that draw the same entry hide their race, and by default there are two
    )
    try:
        with on_chip("v4", "cpu"), pltpu.force_tpu_interpret_mode(params):
            traced = jax.jit(lambda *arrays: function(*arrays)).trace(*arguments)
            assert "pallas_call" in str(traced.jaxpr), "It calls no Pallas kernel."
            got = jax.block_until_ready(traced.lower().compile(device_assignment=(jax.devices()[0],))(*arguments))
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(ours, "f"), np.asarray(theirs, "f"), atol=tolerance, equal_nan=False)
