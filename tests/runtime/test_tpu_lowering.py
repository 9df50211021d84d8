"""Full-size steps as far as JAX takes them towards a TPU. This needs no libtpu, and so sees no use of HBM."""

from pathlib import Path

import jax
import mosaic
import pytest
from jax._src import tpu_info

from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.tools.serving import vllm_class_if_installed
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


def step_for(config, devices=4, attention="pallas", vllm_class=None, **options):
    source = Source.at(CONFIGS / config, None, False)
    target = CompileOptions(XlaCompiler(make_mesh(devices)), attention)
    choice, _ = EngineConfig(source, max_model_len=8192, **options).choose(
        source.config(), target, vllm_class=vllm_class
    )
    return make_step(choice.model, BatchLimits(8192, 256, 2048, 128))


def check_lowering(step, kernels, layers):
    """Its kernels fit the chip, and its cache and logits are donated.

    `layers` are those in a round of the loop or outside it.
    """
    function, args = step.call_for(64, 256)
    with mosaic.recorded_kernels() as recorded:
        text = function._jitted.trace(*function._abstract(args)).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == len(recorded) == kernels
    assert text.count("stablehlo.all_reduce") == 2 * layers + 1  # and one for the embeddings
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(args[1]) + 1 > 1
    for kernel in recorded:
        mosaic.check_memory(kernel)


@pytest.mark.parametrize(
    ("config", "chip", "options", "kernels", "layers_in_a_round"),
    [
        ("llama-8b", "v6e", {"quantization": "int8", "kv_cache_dtype": "fp8"}, 8, 1),
        ("qwen3-moe-30b", "v5p", {}, 4, 1),
        ("llama-8b", "v4", {}, 3, 1),
        ("llama-8b", "v5e", {"impl": "flax_nnx", "quantization": "int4", "kv_cache_dtype": "int8"}, 8, 1),
        ("qwen3-moe-30b", "v6e", {"quantization": "fp8"}, 7, 1),
        ("qwen2-7b", "tpu7x", {}, 3, 1),
        ("gemma2-9b", "v5e", {}, 6, 2),
    ],
    indirect=["chip"],
)
def test_lowers_to_mosaic_with_two_sums_a_layer_and_the_cache_donated(
    config, chip, options, kernels, layers_in_a_round
):
    check_lowering(step_for(config, **options), kernels, layers_in_a_round)


@pytest.mark.parametrize(
    ("config", "chip", "kernels", "layers"),
    [
        ("llama-8b", "v5e", 3, 1),
        # In these two classes, one round does not join the loop.
        pytest.param("qwen3-moe-30b", "v6e", 8, 2, marks=pytest.mark.e2e),
        pytest.param("gemma2-9b", "v5p", 6, 4, marks=pytest.mark.long),
        pytest.param("qwen2-7b", "tpu7x", 3, 1, marks=pytest.mark.long),
    ],
    indirect=["chip"],
)
def test_vllms_class_lowers_to_mosaic(config, chip, kernels, layers):
    pytest.importorskip("vllm")
    with vllm_class_if_installed(8192) as vllm_class:
        step = step_for(config, vllm_class=vllm_class)
        assert type(step.model.module).__module__.startswith("vllm.model_executor.models.")
        check_lowering(step, kernels, layers)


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
    logits = 256 * settings.vocab_size * 4
    assert memory.argument_size_in_bytes == pytest.approx((layers_bytes + embeddings + cache) / 4 + logits, rel=0.01)
    assert memory.temp_size_in_bytes < 2**28
