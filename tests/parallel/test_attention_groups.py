"""A step in attention groups, against eager PyTorch. Caches start as NaN, so a read in the wrong group shows."""

import hybrids
import indexed
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import Chunk
from torch_tpu_bridge.runtime.cache import make_cache, page_bytes
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

PAGES = 5  # in each group, of 32 tokens
BUCKET = 64
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 18}
LATENT |= {"first_k_dense_replace": 0, "num_key_value_heads": 4, "head_dim": 8}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "sliding_window": None}
MODELS = {
    "latent": lambda folder: tiny.save(folder, "deepseek_v3", **LATENT),
    "sinks and windows": lambda folder: tiny.save(folder, "gpt_oss", **tiny.FAMILIES["gpt_oss"]),
    "nine heads": lambda folder: tiny.save(folder, "mixtral", **NINE_HEADS),
    "sparse": lambda folder: indexed.save(folder, "deepseek_v32", num_hidden_layers=2, first_k_dense_replace=0),
    "hybrid": lambda folder: hybrids.save(folder, "qwen3_next", rounds=1),
}
slow = [pytest.mark.e2e, pytest.mark.long]


class Engine:
    """A model's step and cache, with pages that the test hands out."""

    def __init__(self, folder, module, groups, each=1, stages=1, attention="auto", kv_cache_dtype=None):
        source = Source.at(folder, None, False)
        compiler = XlaCompiler(make_mesh(groups * each, stages=stages))
        options = CompileOptions(compiler, attention, expert_parallel=True, attention_groups=groups)
        config = EngineConfig(source, "float32", 64, 4, BUCKET, kv_cache_dtype=kv_cache_dtype)
        self.model, limits = config.build(source.config(), options)
        self.params = self.model.load_weights(module.state_dict().items())
        self.step = make_step(self.model, limits)
        cache = make_cache(self.model, PAGES, 32)
        self.cache = [array * jnp.nan if array.dtype == jnp.float32 else array for array in cache]

    def run(self, chunks):
        """The log-probabilities that follow each chunk."""
        output, self.cache = self.step.run(self.params, self.cache, self.step.limits.pack(chunks, BUCKET))
        return np.asarray(jax.nn.log_softmax(output.logits[: len(chunks)]))

    def follow(self, prompts, pages, spans):
        """Run the span of each prompt that has one, and return the tokens so far with their log-probabilities."""
        chunks = [Chunk(prompts[at][start:end], start, pages[at], state_slot=at) for at, (start, end) in spans.items()]
        return list(zip((prompts[at][:end] for at, (_, end) in spans.items()), self.run(chunks), strict=True))


def uneven_steps(engine, groups):
    """The last group has two sequences and most of the tokens, the first has one, and any others are idle."""
    prompts = tiny.prompts(42, 9, 20)
    owners = groups - 1, 0, groups - 1
    entries = [3, 0], [3, 1], [1, 2]  # so two groups use the same entries of their arrays
    pages = [[entry * groups + owner for entry in own] for owner, own in zip(owners, entries, strict=True)]
    steps = {0: (0, 40), 1: (0, 7), 2: (0, 3)}, {1: (7, 8)}, {2: (3, 20), 1: (8, 9), 0: (40, 41)}, {0: (41, 42)}
    return [pair for spans in steps for pair in engine.follow(prompts, pages, spans)]


def assert_as_eager(module, results):
    for tokens, logprobs in results:
        np.testing.assert_allclose(logprobs, tiny.eager_logprobs(module, tokens)[-1], atol=5e-4)


@pytest.mark.parametrize(
    ("kind", "groups", "options"),
    [
        ("latent", 4, {"each": 2}),
        pytest.param("sinks and windows", 3, {"each": 2}, marks=slow),
        ("sparse", 2, {"each": 2}),
        pytest.param("nine heads", 2, {"each": 2, "stages": 2}, marks=pytest.mark.e2e),
        pytest.param("latent", 2, {"attention": "pallas"}, marks=slow),
        pytest.param("hybrid", 2, {"each": 2}, marks=slow),
        pytest.param("latent", 8, {}, marks=slow),
        pytest.param("nine heads", 4, {}, marks=slow),
        pytest.param("sparse", 3, {"stages": 2}, marks=slow),
    ],
    ids=str,
)
def test_uneven_and_idle_groups_are_right_and_write_only_their_own_tokens(kind, groups, options, tmp_path):
    module = MODELS[kind](tmp_path)
    engine = Engine(tmp_path, module, groups, **options)
    assert_as_eager(module, uneven_steps(engine, groups))
    for array in engine.cache[: len(engine.model.model_spec.cache_arrays)]:
        for shard in array.addressable_shards:
            group = shard.index[2].start // shard.data.shape[2] % groups
            rows = np.isfinite(shard.data[0, :, 0, :, 0]).sum()
            assert rows == {0: 9, groups - 1: 42 + 20}.get(group, 0)


@pytest.mark.parametrize("dtype", [pytest.param("int8", marks=pytest.mark.e2e), pytest.param("fp8", marks=slow)])
def test_an_8_bit_cache_is_as_one_devices_and_its_pages_move_between_groups(dtype, tmp_path):
    module = MODELS["nine heads"](tmp_path)
    single = Engine(tmp_path, module, 1, kv_cache_dtype=dtype)
    grouped = Engine(tmp_path, module, 3, each=2, kv_cache_dtype=dtype)
    prompts = tiny.prompts(41)
    ((_, want),) = single.follow(prompts, [[1, 2]], {0: (0, 40)})
    ((_, got),) = grouped.follow(prompts, [[4, 7]], {0: (0, 40)})
    np.testing.assert_allclose(got, want, atol=0.02)

    (ours,), (theirs,) = grouped.model.cache_groups, single.model.cache_groups
    contents = [np.asarray(each) for each in ours.gather(grouped.cache, np.array([4, 7]))]
    assert contents[0].shape == (2, 3, 32, 128)
    shardings = [array.sharding for array in grouped.cache]
    scatter = jax.jit(ours.scatter, out_shardings=shardings)
    grouped.cache = scatter(grouped.cache, np.array([8, 5]), contents)  # the same entries of another group, swapped
    single.cache = theirs.scatter(single.cache, np.array([4, 3]), contents)
    ((_, want),) = single.follow(prompts, [[1, 2]], {0: (40, 41)})
    for engine, pages in (grouped, [4, 7]), (grouped, [8, 5]), (single, [4, 3]):
        np.testing.assert_allclose(engine.follow(prompts, [pages], {0: (40, 41)})[0][1], want, atol=0.02)

    ids = np.array([8, 5])
    for program in scatter.lower(grouped.cache, ids, contents), jax.jit(ours.gather).lower(grouped.cache, ids):
        assert "all-gather" not in program.compile().as_text()
    assert page_bytes(grouped.model, 32) == page_bytes(single.model, 32) * 2 // 3  # two of the three KV heads
