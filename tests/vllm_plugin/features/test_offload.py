"""`--kv-offloading-size`: evicted prefixes come back from host memory, and the answers are eager PyTorch's."""

import pytest
import serving
import tiny
from serving import completions, generate, greedy

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e
OPTIONS = serving.QUICK | {"max_model_len": 128, "kv_offloading_size": 0.01}
ENGINES = {
    "sharded": ("llama", {"tensor_parallel_size": 2, "num_gpu_blocks_override": 10, "enforce_eager": False}),
    "windows": ("gemma3_text", {"async_scheduling": False, "num_gpu_blocks_override": 18}),
}
PROMPTS = tiny.prompts(70, 64, 90, 81, 100)  # their pages are several times the cache's
one_engine = pytest.mark.parametrize("engine", ["sharded"], indirect=True)


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    family, options = ENGINES[request.param]
    module = tiny.save(folder := tmp_path_factory.mktemp(family), family, **tiny.FAMILIES[family])
    with serving.serve(folder, **OPTIONS | options) as llm:
        yield llm, module


def cached_in_turn(llm, module, prompts=PROMPTS):
    """Answer each prompt alone, check it, and return how many of its tokens were not computed."""
    results = [generate(llm, [prompt], greedy(3))[0] for prompt in prompts]
    tiny.assert_greedy(module, prompts, completions(results), 3)
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_evicted_prefixes_come_back_with_no_compile(engine):
    llm, module = engine
    is_warm = not llm.llm_engine.model_config.enforce_eager
    with tiny.counted() as events:
        assert cached_in_turn(llm, module) == [0] * 5
        assert llm.reset_prefix_cache()
        assert cached_in_turn(llm, module) == [64, 48, 80, 80, 96]
        tiny.assert_greedy(module, PROMPTS * 2, completions(generate(llm, PROMPTS * 2, greedy(20))), 20)
    assert not (is_warm and events["backend_compile"])
    serving.assert_nothing_leaked(llm)


@one_engine
def test_a_weight_update_clears_them_even_with_requests_under_way(engine):
    llm, module = engine
    cached_in_turn(llm, module)
    core = llm.llm_engine
    core.add_request("under way", {"prompt_token_ids": PROMPTS[1]}, greedy(30))
    core.step()
    llm.collective_rpc("sync_weights", args=(tiny.sharpened(module).state_dict(),))
    while core.has_unfinished_requests():
        core.step()
    others = [PROMPTS[0], *PROMPTS[2:]]
    assert cached_in_turn(llm, module, others) == [0] * 4
    assert all(cached_in_turn(llm, module, others))


def test_the_host_holds_no_more_than_it_is_given(tmp_path):
    from torch_tpu_bridge.vllm_plugin.features.offload import Offload

    module = tiny.save(tmp_path)
    size = 2**18
    with serving.serve(tmp_path, **OPTIONS | ENGINES["sharded"][1] | {"kv_offloading_size": size / 2**30}) as llm:
        for _ in range(2):
            cached_in_turn(llm, module)
        pages = serving.runner(llm).features.find(Offload)._host_pages._pages
    arrays = [array for page in pages.values() for array in page]
    assert size / 2 < sum(shard.data.nbytes for array in arrays for shard in array.addressable_shards) <= size
    assert {array.sharding.memory_kind for array in arrays} == {"pinned_host"}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ("llama", {"kv_offloading_size": -1}, "above 0"),
        ("llama", {"kv_offloading_backend": "lmcache"}, "--kv-offloading-backend"),
        ("llama", {"kv_offloading_size": 1e-9}, "no room for two pages"),
        ("mamba", {"model_impl": "transformers"}, "it has recurrent layers"),
    ],
)
def test_what_cannot_be_offloaded_is_refused(family, options, message, tmp_path):
    tiny.save(tmp_path, family)
    with pytest.raises((ttb.BridgeError, ValueError), match=message), serving.serve(tmp_path, **OPTIONS | options):
        pass
