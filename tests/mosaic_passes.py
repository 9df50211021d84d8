"""Runs Mosaic's layout passes on one kernel: `python mosaic_passes.py GENERATION MXU_SIZE [--print] < KERNEL.mlir`.

jaxlib 0.8.1 has these passes as open source, and later ones leave them to libtpu. It cannot share a process with the
project's jaxlib, so `mosaic.check_layouts` runs this file with it on the path. `--print` prints the result, less
what is dead or repeated in it.
"""

import re
import sys

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu
from jaxlib.version import __version__

WAIT = re.compile(r'tpu\.wait_dma"\((?P<operands>[^)]*)\).*? : \((?P<types>.*)\) -> \(\)')


def with_old_waits(text):
    """JAX writes every operation in its old form but the wait for a DMA, whose semaphore used to come first."""

    def rewrite(wait):
        source, target, semaphore = wait["operands"].split(", ")
        source_type, target_type, semaphore_type = re.split(r", (?=memref<)", wait["types"])
        return (
            f'tpu.wait_dma2"({semaphore}, {source}, {target}) {{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}}'
            f" : ({semaphore_type}, {source_type}, {target_type}) -> ()"
        )

    return WAIT.sub(rewrite, text)


def pipeline(generation, mxu_size):
    chip = f"hardware-generation={generation}"
    mxu = f"mxu-contracting-size={mxu_size} mxu-noncontracting-size={mxu_size}"
    passes = [
        "mosaic-serde{serialize=false}",
        f"func.func(tpu-infer-memref-layout{{{chip}}})",
        "canonicalize",
        "cse",
        f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
        "canonicalize",
        "cse",
        f"func.func(tpu-infer-vector-layout{{{chip}}})",
        f"func.func(tpu-relayout-insertion{{{chip}}})",
        f"func.func(tpu-apply-vector-layout{{{chip} {mxu} max-sublanes-in-scratch=72}})",
    ]
    return f"builtin.module({','.join(passes)})"


def make_context():
    dialects = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(dialects)
    context = ir.Context()
    context.append_dialect_registry(dialects)
    context.load_all_available_dialects()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True  # a serialized kernel's operations are in no dialect
    context.enable_multithreading(False)
    return context


if __name__ == "__main__":
    if __version__ != "0.8.1":
        sys.exit(f"The passes need jaxlib 0.8.1, and the one on the path is {__version__}.")
    with make_context():
        module = ir.Module.parse(with_old_waits(sys.stdin.read()))
        try:
            PassManager.parse(pipeline(*sys.argv[1:3])).run(module.operation)
        except ir.MLIRError as error:
            sys.exit(str(error))
        if "--print" in sys.argv:
            PassManager.parse("builtin.module(canonicalize,cse)").run(module.operation)
            print(module.operation.get_asm(print_generic_op_form=True))
