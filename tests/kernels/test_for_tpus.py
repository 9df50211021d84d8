"""Every row of `kernel_table.FORMS` through every check that needs no libtpu, and a bad kernel for each check."""

import re
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mosaic
import numpy as np
import pytest
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from kernel_table import FORMS, attention, delta_rule, experts, mamba2, shaped
from tiny import long

import torch_tpu_bridge
from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.errors import InputError
from torch_tpu_bridge.kernels.attention.paged import UNLIMITED_WINDOW

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


@cache
def kernels_of(form, chip):
    return mosaic.lower(FORMS[form].function, FORMS[form].large, chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("form", FORMS)
def test_fits_smem_and_vmem(form, chip):
    for kernel in kernels_of(form, chip):
        mosaic.check_memory(kernel)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("form", FORMS)
def test_mosaic_lays_it_out(form, chip, old_jaxlib):
    for kernel in kernels_of(form, chip):
        mosaic.check_layouts(kernel, old_jaxlib)


@pytest.mark.parametrize("dma", ["on_wait", long("eager")])
@pytest.mark.parametrize("form", FORMS)
def test_two_cores_have_no_race_and_use_no_unset_memory(form, dma):
    row = FORMS[form]
    mosaic.check_on_two_cores(row.function, row.reference, row.small(np.random.default_rng(0)), row.tolerance, dma)


def test_every_file_with_a_kernel_has_a_row():
    package = Path(torch_tpu_bridge.__file__).parent
    files = [file for file in package.rglob("*.py") if re.search(r"\bpl\.(pallas_call|kernel)\b", file.read_text())]
    locations = "".join(kernel.old_ir for form in FORMS for kernel in kernels_of(form, "v6e"))
    assert files
    assert not [file for file in files if str(file) not in locations]


def test_attentions_smem_stops_growing_with_the_batch():
    def smem(tokens):
        row = attention(2, 1, 64, 64, tokens=tokens, slots=tokens, right_window=UNLIMITED_WINDOW)
        return [kernel.memory["smem"] for kernel in mosaic.lower(row.function, row.large, "v6e")]

    assert smem(2**14) == smem(2**18)


def test_the_longest_page_table_fits_smem_and_a_longer_one_is_refused():
    row = partial(attention, 2, 1, 64, 64, page_size=16, in_runs=True, right_window=UNLIMITED_WINDOW)
    longest = row(context=16 * 98_304)
    for kernel in mosaic.lower(longest.function, longest.large, "v6e"):
        mosaic.check_memory(kernel)
    longer = row(context=16 * 98_305)
    with pytest.raises(InputError, match=r"98,305 pages of 16.*--block-size"):
        mosaic.lower(longer.function, longer.large, "v6e")


def test_megablox_takes_only_as_many_rows_as_smem_has_room_for():
    most = experts(512, 128, 128, "bfloat16", tokens=2**21)
    mosaic.check_memory(*mosaic.lower(most.function, most.large, "v6e"))
    more = experts(512, 128, 128, "bfloat16", tokens=2**24)
    with mosaic.on_chip("v6e"):
        assert "pallas_call" not in str(jax.make_jaxpr(more.function)(*more.large))


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(24))
def test_attention_of_random_sizes_fits_and_is_laid_out(seed, chip, request):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    group, kv_heads, key_size, value_size = pick(
        (pick(1, 2, 7, 16), pick(1, 2, 3, 8), *[pick(64, 80, 128, 256)] * 2),
        (1, pick(32, 40), 128, 128),
        (71, 1, 64, 64),
        (pick(16, 128), 1, 576, 512),
    )
    row = attention(
        group * kv_heads,
        kv_heads,
        key_size,
        value_size,
        latent=key_size > value_size,
        page_size=pick(32, 128, 256),
        tokens=pick(16, 64, 2048, 2**16),
        slots=pick(1, 256, 4096),
        context=pick(256, 2**13, 2**20),
        dtype=pick("bfloat16", "float32"),
        cache_dtype=pick(None, None, "int8", "float8_e4m3fn"),
        per_head=pick(False, True),
        window=pick(None, 4096),
    )
    kernels = mosaic.lower(row.function, row.large, chip)
    for kernel in kernels:
        mosaic.check_memory(kernel)
    for kernel in kernels:
        mosaic.check_layouts(kernel, request.getfixturevalue("old_jaxlib"))


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sizes", [(1, 1, 16, 16), (2, 6, 24, 40), (1, 3, 128, 128), (1, 24, 256, 256)], ids=str)
def test_recurrences_of_odd_sizes_fit_and_are_laid_out(sizes, dtype, chip, old_jaxlib):
    for form in partial(delta_rule, *sizes, False), partial(delta_rule, *sizes, True), partial(mamba2, *sizes):
        row = form(dtype=dtype)
        for kernel in mosaic.lower(row.function, row.large, chip):
            mosaic.check_memory(kernel)
            mosaic.check_layouts(kernel, old_jaxlib)


def copy(x, out, *_):
    out[...] = x[...]


def copy_with_scoped_vmem(x, out):
    def through(scratch):
        scratch[:8] = x[...]
        out[...] = scratch[:8]

    pl.run_scoped(through, pltpu.VMEM((2**15, 128), x.dtype))


def in_blocks(rows, lanes):
    block = pl.BlockSpec((rows, lanes), lambda i: (i, 0))
    return {"grid": (2,), "in_specs": [block], "out_specs": block}


def limited_to(size):
    return {"compiler_params": pltpu.CompilerParams(vmem_limit_bytes=size)}


@pytest.mark.parametrize(
    ("body", "shape", "options", "fault"),
    [
        (copy, (8, 128), {"scratch_shapes": [pltpu.SMEM((2**18 + 1,), jnp.int32)]}, "bytes of SMEM"),
        (copy, (2**14, 128), in_blocks(2**13, 128) | limited_to(12 * 2**20), "needs 16,777,216 bytes of VMEM"),
        (copy, (2**15, 1), in_blocks(2**14, 1), "needs 33,554,432 bytes of VMEM"),
        (copy_with_scoped_vmem, (8, 128), {}, "its limit is 16,777,216"),
        (copy, (8, 128), limited_to(32 * 2**20), "more than the chip has"),
    ],
    ids=["SMEM", "two buffers a block", "padded lanes", "scoped VMEM", "a limit past the chip's"],
)
def test_finds_a_kernel_that_does_not_fit(body, shape, options, fault):
    x = shaped(shape, "float32")
    (kernel,) = mosaic.lower(pl.pallas_call(body, x, **options), [x], "v4")
    with pytest.raises(AssertionError, match=fault):
        mosaic.check_memory(kernel)


@pytest.mark.parametrize("chip", CHIPS)
def test_finds_a_kernel_that_indexes_lanes_at_run_time(chip, old_jaxlib):
    def body(start, x, out):
        out[...] = x[:, pl.ds(start[0], 128)]

    in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    call = pl.pallas_call(body, shaped((8, 128), "float32"), in_specs=in_specs)
    (kernel,) = mosaic.lower(call, [shaped((1,), "int32"), shaped((8, 512), "float32")], chip)
    with pytest.raises(AssertionError, match="multiple of 128"):
        mosaic.check_layouts(kernel, old_jaxlib)


def both_cores_write(x, out, scratch, semaphore):
    pltpu.sync_copy(x, scratch)
    pltpu.sync_copy(scratch, out)


def reads_before_it_waits(x, out, scratch, semaphore):
    fetch = pltpu.make_async_copy(x, scratch, semaphore)
    fetch.start()
    scratch[...] += 0
    fetch.wait()
    pltpu.sync_copy(scratch, out)


def overlaps_its_writes(x, out, scratch, semaphore):
    pltpu.sync_copy(x, scratch)
    stores = [pltpu.make_async_copy(scratch, out, semaphore) for _ in range(4)]
    for store in stores:
        store.start()
    for store in stores:
        store.wait()


def reads_unset_scratch(x, out, scratch, semaphore):
    unset = scratch[...]
    pltpu.sync_copy(x, scratch)
    scratch[...] += 0 * unset
    pltpu.sync_copy(scratch, out)


@pytest.mark.parametrize(
    ("body", "steps", "fault"),
    [
        (both_cores_write, 2, "RACE"),
        (reads_before_it_waits, 1, "RACE"),
        (overlaps_its_writes, 1, "RACE"),
        (reads_unset_scratch, 1, "nan"),
    ],
)
def test_finds_a_kernel_that_is_right_only_by_luck(body, steps, fault):
    x = np.ones((8, 128), "f")
    make_call = partial(  # `pallas_call` looks for the interpreter as it is called
        pl.pallas_call,
        body,
        shaped(x.shape, x.dtype),
        grid=(steps,),
        in_specs=[IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )
    with pytest.raises(Exception, match=fault):
        mosaic.check_on_two_cores(lambda x: make_call()(x), lambda x: x, [x], 0)
