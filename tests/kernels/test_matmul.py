"""The Pallas matmuls. `test_for_tpus.py` checks their memory, layouts and races, and holds them to their references."""

import bytes_moved
import jax
import jax.numpy as jnp
import mosaic
import numpy as np
import pytest
import tiny
from jax import pallas as pl
from jax.sharding import NamedSharding, PartitionSpec
from kernel_table import FORMS, fused_experts, linear, quantized_experts, shaped
from tiny import long

from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.kernels.matmul import columns, dense, widening
from torch_tpu_bridge.kernels.matmul.activation import ELEMENTWISE
from torch_tpu_bridge.kernels.matmul.chip import MatmulTarget
from torch_tpu_bridge.kernels.matmul.visits import visit_sorted_rows
from torch_tpu_bridge.kernels.quantized import SCALE_BITS
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.tools.bench.kernels import jit_on
from torch_tpu_bridge.tools.bench.matrices import dequantized, random_quantized
from torch_tpu_bridge.weights.quantization.formats import FP8, MXFP4, NVFP4
from torch_tpu_bridge.weights.quantization.host import Encoding

AWQ = Encoding("int4", 128, zeros=True, scale_dtype="float16")
BLOCKS = FP8._replace(group=128)


@pytest.mark.parametrize("dtype", SCALE_BITS)
def test_widens_the_bits_of_every_scale_exactly(dtype):
    bits = jnp.dtype(SCALE_BITS[dtype])
    codes = np.arange(256**bits.itemsize).astype(bits)
    want = codes.view(jnp.dtype(dtype)).astype("f")
    kept = np.isfinite(want) & (want != 2.0**-127)  # a TPU has no subnormal float32
    np.testing.assert_array_equal(jax.jit(widening._widen_scales)(codes)[kept], want[kept])


def test_widens_every_fp4_value_exactly_on_a_chip_that_cannot_convert_them():
    values = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn)
    got = jax.jit(lambda x: widening._widen_values(x, MatmulTarget.current()))(values)
    np.testing.assert_array_equal(got, values.astype("f"))


@pytest.mark.parametrize(
    ("encoding", "inputs"),
    [
        (NVFP4, 1200),
        long(AWQ, 8320),
        long(Encoding("int8", zeros=True), 333),
        long(Encoding("float8_e5m2", 48), 3120),
        long(Encoding("int4", 8, True, True, "float16"), 296),
    ],
    ids=str,
)
def test_several_spans_tiles_and_blocks_match_numpy(encoding, inputs, monkeypatch):
    monkeypatch.setattr(widening, "_SPAN", 128)
    monkeypatch.setattr(dense, "_MAX_TILE_ROWS", 16)
    monkeypatch.setattr(dense, "STREAMED_BYTES", inputs * 200)
    rng = np.random.default_rng(0)
    matrix = random_quantized(rng, (inputs, 300), encoding, "float32")
    x = rng.normal(size=(3, 7, inputs)).astype("f")
    got = jax.jit(lambda *arguments: dense.quantized_matmul.__wrapped__(*arguments))(x, matrix)
    np.testing.assert_allclose(got, x @ dequantized(matrix), atol=2e-5)


@pytest.mark.parametrize("tokens", [16, long(130)])
@pytest.mark.parametrize("ids", [(0, 2, 3), long((3,)), long((1,))], ids=str)
def test_experts_in_several_blocks_match_the_reference(ids, tokens, monkeypatch):
    """Of 3 experts, so an id of 3 is another device's."""
    monkeypatch.setattr(columns.ColumnBlocks, "within", lambda self, *_: self)
    row = fused_experts(3, 256, 256, BLOCKS, "float32", tokens=tokens, ids=ids)
    mosaic.check_on_two_cores(row.function, row.reference, row.small(np.random.default_rng(0)), row.tolerance)


@pytest.mark.parametrize("cores", [1, 2])
def test_every_experts_tiles_are_visited_once_and_no_two_cores_share_a_tile(cores):
    rng = np.random.default_rng(0)
    visit = jax.jit(lambda sizes: visit_sorted_rows(sizes, 5, 4, cores))
    for rows in [*range(21)] * 5:
        owners = np.sort(rng.choice(rng.choice(6, 4), rows))
        visits = jax.device_get(visit(np.bincount(owners, minlength=6).astype("i")))
        runs = np.stack([visits.experts, visits.tiles], 1).reshape(cores, -1, 2)
        live = [tuple(pair) for run, count in zip(runs, visits.counts, strict=True) for pair in run[:count]]
        assert live == sorted({(owner, row // 4) for row, owner in enumerate(owners)})
        tiles = [tile for run in runs for tile in {*run[:, 1]}]
        assert len(tiles) == len({*tiles} & {*range(5)})
        assert {*visits.experts} <= {*range(6)}


@pytest.mark.parametrize(
    ("model", "measure"),
    [
        ("Qwen3-30B-A3B-FP8", bytes_moved.expert_bytes),
        pytest.param("Qwen3-30B-A3B-FP8", bytes_moved.linear_bytes, marks=pytest.mark.e2e),
        pytest.param("gpt-oss-20b", bytes_moved.expert_bytes, marks=pytest.mark.e2e),
        long("Llama-3-8B-AWQ", bytes_moved.linear_bytes),
    ],
)
def test_a_decode_step_moves_little_more_than_the_packed_weights(model, measure):
    """A token chooses two experts of four, since the bound is harder to keep for few."""
    layer = bytes_moved.LAYERS[model]._replace(experts=4, chosen=2)
    moved, packed = measure(layer, 1, "v6e")
    assert packed < moved <= 1.1 * packed


@pytest.mark.parametrize(
    ("chip", "encoding", "int8_inputs", "operands"),
    [
        ("v6e", Encoding("int8"), True, ("i8", "i8")),
        ("tpu7x", Encoding("int8"), True, ("bf16", "bf16")),
        ("v6e", Encoding("int8"), False, ("bf16", "bf16")),
        ("tpu7x", BLOCKS, False, ("bf16", "f8E4M3FN")),
        ("v6e", BLOCKS, False, ("bf16", "bf16")),
    ],
)
def test_the_matrix_unit_takes_8_bits_where_it_can(chip, encoding, int8_inputs, operands):
    row = linear(128, 128, encoding, tokens=32, int8_inputs=int8_inputs)
    (kernel,) = mosaic.lower(row.function, row.large, chip)
    (matmul,) = (line for line in kernel.old_ir.splitlines() if 'tpu.matmul"' in line)
    assert "(vector<32x128x{}>, vector<128x128x{}>, ".format(*operands) in matmul


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("tokens", [16, 64, 256, 2048])
def test_real_models_shards_take_the_kernels(tokens, chip, old_jaxlib):
    rows = [
        fused_experts(128, 2048, 192, FP8._replace(group=64), tokens=tokens),  # Qwen3-30B-A3B on four devices
        fused_experts(32, 2880, 2880, MXFP4, tokens=tokens, interleaved=True),
        fused_experts(32, 2880, 360, MXFP4._replace(group=8), tokens=tokens),  # gpt-oss on eight
        fused_experts(32, 7168, 2048, BLOCKS, tokens=tokens),  # DeepSeek-V3, by experts
        fused_experts(8, 4096, 14336, None, tokens=tokens),  # Mixtral
        quantized_experts(128, 2048, 1536, Encoding("int8"), tokens=tokens, int8_inputs=True),
        linear(28672, 8192, AWQ, tokens=tokens),  # Llama 70B
        linear(7168, 576, BLOCKS, tokens=tokens),
    ]
    for row in rows:
        for kernel in mosaic.lower(row.function, row.large, chip):
            mosaic.check_memory(kernel)
            mosaic.check_layouts(kernel, old_jaxlib)


def test_mosaic_lays_out_every_operation_of_an_activation(old_jaxlib):
    def body(x, out):
        x = x[...]
        mask = x > 1
        binary = dict.fromkeys("add div eq ge gt le lt max min mul ne pow sub".split(), (x, x + 1))  # noqa: SIM905
        others = {"and": (mask, x < 2), "or": (mask, x < 0), "not": (mask,), "select_n": (mask, x, -x)}
        operands = binary | others | {"integer_pow": (x, 3)}
        out[...] = sum(function(*operands.get(name, (x,))).astype("f") for name, function in ELEMENTWISE.items())

    x = shaped((16, 128), "float32")
    mosaic.check_layouts(*mosaic.lower(pl.pallas_call(body, x), [x], "v4"), old_jaxlib)


def test_what_no_kernel_takes_falls_back_to_the_reference():
    def kernels(row):
        with mosaic.on_chip("v4"):
            return str(jax.make_jaxpr(row.function)(*row.large)).count("pallas_call")

    assert not kernels(linear(256, 128, AWQ, "float16", tokens=16))
    assert not kernels(linear(2**17, 128, AWQ, tokens=16))  # one block of columns would overflow VMEM
    assert not kernels(fused_experts(4, 256, 256, BLOCKS, tokens=2**21))  # and these tiles, SMEM


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("topology", ["v6e:2x2", long("v4:2x2x1"), long("v5e:2x2"), long("tpu7x:2x2x1")])
@pytest.mark.parametrize("form", [name for name in FORMS if name.startswith(("quantized", "fused"))])
def test_a_tpus_compiler_takes_it_and_copies_no_weights(form, topology):
    mesh = make_mesh(1, tiny.tpu_devices(topology))
    x, weights, *routing = FORMS[form].large
    x, *routing = (shaped((16, *each.shape[1:]) if each.shape else (), each.dtype) for each in (x, *routing))
    arguments = jax.tree.map(
        lambda each: shaped(np.shape(each), jnp.result_type(each), sharding=NamedSharding(mesh, PartitionSpec())),
        (x, weights, *routing),
    )
    with jax.set_mesh(mesh):
        compiled = jit_on(mesh, FORMS[form].function).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    assert "tpu_custom_call" in compiled.as_text()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4
