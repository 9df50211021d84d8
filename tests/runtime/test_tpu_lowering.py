"""Full-size steps as far as JAX takes them towards a TPU. This needs no libtpu, and so sees no tiling or memory."""

from functools import partial
from pathlib import Path

import jax
import pytest
from jax._src import tpu_info

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.kernels.attention.packed import packed_attention
from torch_tpu_bridge.kernels.attention.paged import UNLIMITED_WINDOW, AttentionConfig
from torch_tpu_bridge.kernels.attention.pallas_kernel import ragged_paged_attention
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.tools.slices import CHIPS
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

CONFIGS = Path(__file__).parents[1] / "configs"


@pytest.fixture
def chip(request, monkeypatch):
    """Pallas takes the CPU's devices for chips of this generation."""
    chip = CHIPS[request.param]
    monkeypatch.setattr(tpu_info, "get_device_kind", lambda: chip.kind)
    monkeypatch.setattr(tpu_info, "get_num_device_cores", lambda: 1 + chip.megacore)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("chip", ["v6e"], indirect=True)
def test_attention_that_looks_ahead_lowers_to_mosaic(chip):
    kernel = partial(packed_attention, ragged_paged_attention, AttentionConfig(0.1, right_window=UNLIMITED_WINDOW))
    x, starts = jax.ShapeDtypeStruct((1024, 16, 80), "bfloat16"), jax.ShapeDtypeStruct((67,), "int32")
    assert (
        jax.jit(kernel).trace(x, x, x, starts).lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")
        == 3
    )


def step_for(config, devices=4, attention="pallas", **options):
    source, target = (
        Source.at(CONFIGS / config, None, False),
        CompileOptions(XlaCompiler(make_mesh(devices)), attention),
    )
    model, _ = EngineConfig(source, max_model_len=8192, **options).build(source.config(), target)
    return make_step(model, BatchLimits(8192, 256, 2048, 128))


@pytest.mark.parametrize(
    ("config", "chip", "options", "kernels", "layers_in_a_round"),
    [
        ("llama-8b", "v6e", {"quantization": "int8", "kv_cache_dtype": "fp8"}, 3, 1),
        ("qwen3-moe-30b", "v5p", {}, 5, 1),
        ("llama-8b", "v4", {}, 3, 1),
        ("llama-8b", "v5e", {"impl": "flax_nnx", "quantization": "int4", "kv_cache_dtype": "int8"}, 3, 1),
        ("qwen3-moe-30b", "v6e", {"quantization": "fp8"}, 3, 1),
        ("qwen2-7b", "tpu7x", {}, 3, 1),
        ("gemma2-9b", "v5e", {}, 6, 2),
    ],
    indirect=["chip"],
)
def test_lowers_to_mosaic_with_two_sums_a_layer_and_the_cache_donated(
    config, chip, options, kernels, layers_in_a_round
):
    function, args = step_for(config, **options).call_for(64, 256)
    text = function._jitted.trace(*function._abstract(args)).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == kernels
    assert text.count("stablehlo.all_reduce") == 2 * layers_in_a_round + 1  # and one for the embeddings
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(args[1]) > 0


@pytest.mark.parametrize(
    ("config", "name", "layers_bytes"),
    [
        ("llama-8b", "int4", 6.98e9 * 4.375 / 8),
        ("llama-8b", "int8", 6.98e9),
        ("qwen3-moe-30b", "fp8", 29.9e9 + 48 * 128 * (2 * 768 + 4 * 2048) * 4),  # with its experts' scales
    ],
)
def test_the_cpus_compiler_keeps_no_widened_copy_of_the_weights_or_the_cache(config, name, layers_bytes):
    step = step_for(config, attention="xla", quantization=name, kv_cache_dtype="fp8")
    memory, settings = step.lower(64, 256).compile().memory_analysis(), step.model.module.config
    cache = 256 * 128 * settings.num_hidden_layers * settings.num_key_value_heads * 2 * 128
    embeddings = 2 * 2 * settings.vocab_size * settings.hidden_size
    assert memory.argument_size_in_bytes == pytest.approx((layers_bytes + embeddings + cache) / 4, rel=0.01)
    assert memory.temp_size_in_bytes < 2**28
