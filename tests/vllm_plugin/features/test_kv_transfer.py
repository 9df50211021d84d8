"""Disaggregated prefill and decode, between two engines in this process. The answers are eager PyTorch's."""

import random
import re
import shutil
import socket

import fleet
import hybrids
import indexed
import numpy as np
import pytest
import seeing
import serving
import tiny
from msgspec.structs import replace
from vllm.lora.request import LoRARequest

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import compile_all
from torch_tpu_bridge.runtime.memory import bytes_on_each_device
from torch_tpu_bridge.runtime.page_transfer import GroupPages
from torch_tpu_bridge.vllm_plugin.disaggregation import channel, consumer
from torch_tpu_bridge.vllm_plugin.disaggregation.messages import Claim
from torch_tpu_bridge.vllm_plugin.disaggregation.settings import TransferSettings

pytestmark = pytest.mark.e2e
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
_SEEDS = random.Random(0)


def fresh(*lengths):
    """Prompts that no engine has cached."""
    return [_SEEDS.choices(range(3, tiny.VOCAB), k=length) for length in lengths]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("windows")


@pytest.fixture(scope="module")
def module(folder):
    return tiny.save(folder, "gemma3_text", **tiny.ALTERNATING)


@pytest.fixture(scope="module")
def engines(folder, module):
    options = {"enforce_eager": False, "enable_lora": True, "max_lora_rank": 8, "num_gpu_blocks_override": 40}
    with fleet.pair(folder, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 3}, **options) as both:
        assert serving.runner(both.consumer).step.model.gives_back_pages
        yield both


@pytest.fixture
def pair(engines):
    yield engines
    engines.assert_nothing_leaked()


def connector(llm):
    return fleet.scheduler(llm).connector


def cause(result):
    assert result.outputs[0].finish_reason == "error"
    return result.outputs[0].stop_reason


def test_pages_travel_between_two_shardings_with_no_compile(pair, module):
    with tiny.counted() as events:
        pair.assert_transfers(module, fresh(2, 16, 17, 27, 28, 33, 100))  # at 27, the window has just left a page
    assert not events["backend_compile"]


def test_moving_pages_copies_no_cache(pair):
    model = serving.runner(pair.consumer).step.model
    shapes = model.cache_shapes(100_000, 16)
    calls = GroupPages(model, 0, shapes).calls()
    compile_all(calls)
    assert all(call.memory.while_running < bytes_on_each_device(shapes) / 100 for call in calls)


def test_a_long_prompt_travels_in_parts_and_only_what_the_consumer_lacks(pair, module, monkeypatch):
    claims = []
    monkeypatch.setattr(consumer, "send_claim", lambda *args: claims.append(args[1]) or channel.send_claim(*args))
    producer = connector(pair.producer)._producer
    monkeypatch.setattr(producer._pages, "staging_bytes", producer._pages.bytes_of([(0, 0)]))  # a page for each device
    (prompt,) = fresh(120)
    pair.assert_transfers(module, [prompt[:81]])
    pair.until(lambda: not producer._staged)
    counts = [len(claim.positions) for claim in claims]
    assert (counts[0], counts[-1], max(-np.diff(counts))) == (6, 0, 2)
    claims.clear()
    pair.assert_transfers(module, [prompt])
    assert min(place for _, place in claims[0].positions) == 5
    pair.assert_transfers(module, [prompt[:81]])  # it lacks nothing, and gives the ticket back


def test_the_samples_of_one_prompt_share_its_ticket(pair, module):
    prompts = fresh(70)
    (prefilled,) = pair.results([pair.submit(pair.producer, prompts[0], 1, fleet.PREFILL, n=3, temperature=1)])
    ticket = prefilled.kv_transfer_params
    with pair.counting() as counts:
        (result,) = pair.results([pair.submit(pair.consumer, prompts[0], 1, ticket, n=3, temperature=1, top_k=1)])
    best = tiny.eager_logprobs(module, prompts[0])[-1].argmax().item()
    assert [list(output.token_ids) for output in result.outputs] == [[best]] * 3
    assert sum(counts) == 1 + 2 * (70 - 64)


def test_running_requests_go_on_while_pages_are_awaited(pair, module):
    prompts = fresh(40, 9)
    (ticket,) = pair.tickets(prompts[:1])
    waiting = pair.submit(pair.consumer, prompts[0], 4, ticket)
    (other,) = pair.results([pair.submit(pair.consumer, prompts[1], 4, None)], [pair.consumer])
    assert waiting not in pair.ended
    tiny.assert_greedy(module, prompts, serving.completions([*pair.results([waiting]), other]), 4)


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


BAD_TICKETS = {
    "unknown, has expired or has been used": lambda ticket: ticket | {"remote_request_id": "0" * 32},
    "for another prompt": lambda ticket: ticket | {"remote_num_tokens": 20},
    "is for another prompt": lambda ticket: ticket | {"remote_num_tokens": 10**9},
    "'127.0.0.2' is not among allowed_hosts": lambda ticket: ticket | {"remote_host": "127.0.0.2"},
    "'localhost' is not among allowed_hosts": lambda ticket: ticket | {"remote_host": "localhost"},
    "cannot be reached": lambda ticket: ticket | {"remote_port": unused_port()},
    "not a ticket.*remote_port": lambda ticket: ticket | {"remote_port": [1]},
}


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_bad_ticket_is_named_or_recomputed_and_spoils_no_good_one(pair, module, recomputes, monkeypatch):
    monkeypatch.setattr(connector(pair.consumer), "_recomputes", recomputes)
    monkeypatch.setattr(fleet.scheduler(pair.consumer), "recompute_kv_load_failures", recomputes)
    good, *others = fresh(*[40] * 9)
    (ticket,) = pair.tickets([good])
    results = pair.decode(others, [*(spoil(ticket) for spoil in BAD_TICKETS.values()), ticket])
    tiny.assert_greedy(module, [good], serving.completions(pair.decode([good], [ticket])), 4)
    pair.assert_nothing_leaked()
    assert pair.consumer.reset_prefix_cache()
    results += pair.decode([good], [ticket])
    if recomputes:
        tiny.assert_greedy(module, [*others, good], serving.completions(results), 4)
    else:
        for result, message in zip(results, [*BAD_TICKETS, "for another prompt", "has been used"], strict=True):
            assert re.search(message, cause(result))


def test_a_request_that_is_recomputed_does_not_block_those_that_fill_the_cache(pair, module, monkeypatch):
    monkeypatch.setattr(connector(pair.consumer), "_recomputes", True)
    monkeypatch.setattr(fleet.scheduler(pair.consumer), "recompute_kv_load_failures", True)
    pool = fleet.scheduler(pair.consumer).kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 25)
    prompts = fresh(96, 96, 96, 16)
    first, *tickets = pair.tickets(prompts)
    results = pair.decode(prompts, [first | {"remote_request_id": "0" * 32}, *tickets], 2)
    tiny.assert_greedy(module, prompts, serving.completions(results), 2)
    pool.free_blocks(taken)
    pair.producer.sleep(0)  # a pause does not wait for the ticket that is left
    assert not fleet.scheduler(pair.producer).has_requests()
    pair.producer.wake_up(["scheduling"])


def test_pages_that_nobody_claims_expire(pair, monkeypatch):
    producer = connector(pair.producer)._producer
    monkeypatch.setattr(producer, "_settings", replace(producer._settings, ticket_timeout=0.3))
    prompts = fresh(40)
    tickets = pair.tickets(prompts)
    assert fleet.scheduler(pair.producer).get_kv_cache_usage()
    pair.assert_nothing_leaked()
    assert "has expired" in cause(*pair.decode(prompts, tickets))


def test_a_producer_that_stops_after_its_grant_fails_the_request_in_time(pair, module, monkeypatch):
    feature = fleet.transfer_feature(pair.consumer)
    monkeypatch.setattr(feature, "_settings", replace(feature._settings, transfer_timeout=0.5))
    prompts = fresh(40)
    name = pair.submit(pair.consumer, prompts[0], 4, *pair.tickets(prompts))
    assert "have not arrived in 0.5 seconds" in cause(*pair.results([name], [pair.consumer]))
    monkeypatch.undo()
    pair.assert_transfers(module, prompts)


def test_a_request_for_the_other_role_is_refused(pair):
    (result,) = pair.results([pair.submit(pair.consumer, [5, 6], 1, fleet.PREFILL)])
    assert "kv_role is kv_consumer" in cause(result)
    with pytest.raises(Exception, match="kv_transfer_params must be an object"):
        pair.submit(pair.consumer, [5, 6], 1, "a ticket")


def test_an_adapter_is_known_by_its_contents(pair, folder, tmp_path):
    adapted = tiny.save_adapter(folder, tmp_path / "one", ["k_proj", "v_proj"], 1)
    tiny.save_adapter(folder, tmp_path / "two", ["k_proj", "v_proj"], 2)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    one, two, copy = (LoRARequest(name, n, str(tmp_path / name)) for n, name in enumerate(["one", "two", "copy"], 1))
    for wrong in two, None:
        prompts = fresh(40)
        assert "differ in adapter" in cause(*pair.decode(prompts, pair.tickets(prompts, one), adapter=wrong))
    results = pair.decode(prompts, pair.tickets(prompts, one), adapter=copy)
    tiny.assert_greedy(adapted, prompts, serving.completions(results), 4)


def mix_with_aborts(pair, module, count):
    """Plain and disaggregated requests, a few at a time, of which a third are aborted at any stage on either side."""
    rng = random.Random(1)
    stems = fresh(100, 100, 100)
    live = {}
    answered = []
    while count or live:
        while count and len(live) < 12:
            count -= 1
            prompt = rng.choice(stems)[: rng.randrange(64)] + fresh(rng.randrange(2, 30))[0]
            llm, transfer = rng.choice([(pair.producer, fleet.PREFILL)] * 4 + [(pair.consumer, None)])
            live[pair.submit(llm, prompt, 1, transfer)] = llm, prompt, transfer
        pair.step()
        for name in list(live):
            llm, prompt, transfer = live[name]
            if result := pair.ended.pop(name, None):
                del live[name]
                if transfer:
                    live[pair.submit(pair.consumer, prompt, 1, result.kv_transfer_params)] = pair.consumer, prompt, None
                else:
                    answered.append((prompt, result))
            elif rng.random() < 0.02:
                llm.llm_engine.abort_request([name])
                del live[name]
    prompts, results = zip(*answered, strict=True)
    tiny.assert_greedy(module, prompts, serving.completions(results), 1)
    return len(answered)


def test_500_mixed_requests_with_aborts_leak_no_page(pair, module):
    assert 200 < mix_with_aborts(pair, module, 500) < 450


def test_a_weight_update_voids_tickets_and_transfers_until_both_sides_have_it(pair, module):
    old = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    prompts = fresh(40, 50)
    tickets = pair.tickets(prompts)
    under_way = pair.submit(pair.consumer, prompts[0], 4, tickets[0])
    pair.until(lambda: fleet.transfer_feature(pair.consumer)._pulls, [pair.consumer])
    pair.consumer.collective_rpc("sync_weights", args=(tiny.sharpened(module).state_dict(),))
    tiny.assert_greedy(module, prompts[:1], serving.completions(pair.results([under_way])), 4)
    assert "differ in weights" in cause(*pair.decode(prompts[1:], tickets[1:]))

    prompts = fresh(40)
    tickets = pair.tickets(prompts)
    pair.producer.collective_rpc("sync_weights", args=(module.state_dict(),))
    assert "unknown" in cause(*pair.decode(prompts, tickets))
    pair.assert_transfers(module, prompts)
    module.load_state_dict(old)
    for llm in pair.producer, pair.consumer:
        llm.collective_rpc("sync_weights", args=(old,))


def test_servers_that_differ_are_refused_by_name(pair, folder):
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "block_size": 32, "hf_overrides": {"rms_norm_eps": 0.1}}
    options |= serving.QUICK | {"kv_transfer_config": fleet.transfer_config("kv_both")}
    with serving.serve(folder, **options) as other:
        mixed = fleet.Pair(pair.producer, other)
        prompts = fresh(40)
        message = cause(*mixed.decode(prompts, mixed.tickets(prompts)))
    for name in "model config", "dtype (torch.float32 on the producer, torch.bfloat16", "KV cache dtype", "block size":
        assert name in message


def test_a_latent_8_bit_cache_and_its_indexers_keys_travel_from_stages_into_attention_groups(tmp_path):
    indexed.save(tmp_path, "deepseek_v32")
    options = {"kv_cache_dtype": "fp8", "enable_prefix_caching": False}
    groups = {"data_parallel_size": 2, "enable_expert_parallel": True}
    with fleet.pair(tmp_path, {"pipeline_parallel_size": 2}, groups, **options) as pair:
        assert serving.runner(pair.consumer).step.model.options.attention_groups == 2
        prompts = fresh(33, 70)
        with pair.counting() as counts:
            got = serving.completions(pair.decode(prompts, pair.tickets(prompts)))
        assert sum(counts) == 8
        alone = serving.completions(pair.decode(prompts, [None, None]))
    assert [each.token_ids for each in got] == [each.token_ids for each in alone]
    assert [each.logprobs for each in got] == [pytest.approx(each.logprobs, abs=5e-3) for each in alone]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "producer", "consumer"),
    [
        ("qwen3_next", {"tensor_parallel_size": 2}, {"speculative_config": NGRAM}),
        ("nemotron_h", {"enable_prefix_caching": False}, {"tensor_parallel_size": 3}),
        ("mamba", {"pipeline_parallel_size": 2, "speculative_config": NGRAM}, {"enable_prefix_caching": False}),
    ],
)
def test_recurrent_state_travels_and_no_slot_leaks(family, producer, consumer, tmp_path):
    module = hybrids.save(tmp_path, family)
    with fleet.pair(tmp_path, producer, consumer) as pair:
        prompts = fresh(2, 16, 17, 33, 90)
        tiny.assert_greedy(module, prompts, serving.completions(pair.decode(prompts, pair.tickets(prompts), 30)), 30)
        prompts = [prompts[-1][:82]]  # a prefix hit leaves the producer one token, which vLLM pads with any drafts
        tiny.assert_greedy(module, prompts, serving.completions(pair.decode(prompts, pair.tickets(prompts))), 4)
        assert mix_with_aborts(pair, module, 200) > 50


@pytest.mark.long
def test_a_prompt_with_a_picture_travels_and_its_ticket_is_for_no_other_picture(tmp_path):
    seeing.save(tmp_path, "qwen2_5_vl")
    with fleet.pair(tmp_path, {}, {}, skip_tokenizer_init=False) as pair:

        def ask(llm, seed, count, transfer):
            messages = seeing.for_vllm("ab", seeing.picture(seed), "ba")
            (name,) = llm.enqueue_chat(messages, serving.greedy(count, extra_args={"kv_transfer_params": transfer}))
            return pair.results([name.partition("-")[0]])[0]

        ticket = ask(pair.producer, 0, 1, fleet.PREFILL).kv_transfer_params
        assert "another prompt" in cause(ask(pair.consumer, 1, 4, ticket))
        with pair.counting() as counts:
            answer = ask(pair.consumer, 0, 4, ticket)
        assert sum(counts) == 4
    seeing.assert_as_generate(tmp_path, [("ab", seeing.picture(0), "ba")], serving.completions([answer]))


@pytest.mark.long
def test_rotary_frequencies_that_follow_the_prompt_need_no_recomputing(tmp_path):
    tiny.save(tmp_path, **tiny.LENGTH_DEPENDENT["dynamic"])
    with fleet.pair(tmp_path, {}, {}, max_model_len=64) as pair:
        prompts = fresh(10, 40)
        tiny.assert_as_generate(tmp_path, prompts, serving.completions(pair.decode(prompts, pair.tickets(prompts))))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"kv_ip": "0.0.0.0"}, {}, "must be this host's address"),
        ({"allowed_hosts": ["prefill.example"]}, {}, "'prefill.example' does not appear to be"),
        ({"transfer_timeout": 0}, {}, "transfer_timeout must be"),
        ({"ticket_timeuot": 5}, {}, "unknown field `ticket_timeuot`"),
        ({}, {"kv_offloading_size": 1}, "not supported with --kv-offloading-size"),
    ],
)
def test_a_bad_setting_is_refused(settings, options, message, folder, module):
    options = serving.QUICK | options | {"kv_transfer_config": fleet.transfer_config("kv_both", **settings)}
    with pytest.raises((ttb.BridgeError, ValueError), match=message), serving.serve(folder, **options):
        pass


def test_a_consumer_connects_only_where_it_is_allowed():
    assert [TransferSettings("127.0.0.3").allows(f"127.0.0.{n}") for n in (1, 3)] == [False, True]
    listed = TransferSettings(allowed_hosts=("127.0.1.0/24", "::1"))
    assert [listed.allows(host) for host in ("127.0.1.9", "::1", "127.0.0.1", "")] == [True, True, False, False]


def test_a_server_that_is_silent_or_is_no_producer_gives_a_refusal():
    claim = Claim("secret", "claimant", positions=[(0, 0)])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "has not answered in 0.1 seconds" in channel.send_claim(silent.getsockname(), claim, 0.1).refusal
        with pytest.raises(ttb.InputError, match="cannot listen"):
            channel.ClaimServer(*silent.getsockname(), print)
    other = channel.ClaimServer("127.0.0.1", 0, lambda claim: ["its own data"])
    try:
        assert channel.send_claim(other.server_address, claim, 5).refusal.endswith("is no producer")
    finally:
        other.close()
