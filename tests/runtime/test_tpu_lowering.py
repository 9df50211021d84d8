"""Full-size steps as far as JAX takes them towards a TPU. This needs no libtpu, and so sees no tiling or memory."""

from pathlib import Path

import jax
import pytest
from jax._src import tpu_info
from tiny import slow

from torch_tpu_bridge.caching.programs import Compiler
from torch_tpu_bridge.loading.source import Source
from torch_tpu_bridge.planning.slices import CHIPS
from torch_tpu_bridge.runtime.batch import Limits
from torch_tpu_bridge.runtime.recipe import Recipe
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.sharding.mesh import make_mesh
from torch_tpu_bridge.wrappers.base import Target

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


@pytest.mark.parametrize(
    ("config", "chip", "kernels", "layers_in_a_round"),
    [
        ("llama-8b", "v6e", 3, 1),
        ("qwen3-moe-30b", "v5p", 5, 1),
        slow("llama-8b", "v4", 3, 1),
        slow("qwen2-7b", "tpu7x", 3, 1),
        slow("gemma2-9b", "v5e", 6, 2),
    ],
    indirect=["chip"],
)
def test_lowers_to_mosaic_with_two_sums_a_layer_and_the_cache_donated(config, chip, kernels, layers_in_a_round):
    source = Source.at(CONFIGS / config, None, False)
    model, _ = Recipe(source, max_model_len=8192).build(source.config(), Target(Compiler(make_mesh(4)), "pallas", True))
    function, args = make_step(model, Limits(8192, 256, 2048, 128)).call_for(64, 256)
    text = function._jitted.trace(*function._abstract(args)).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == kernels
    assert text.count("stablehlo.all_reduce") == 2 * layers_in_a_round + 1  # and one for the embeddings
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(args[1]) > 0
