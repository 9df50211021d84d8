"""A compiled model's `generate` on the paged engine, beside Transformers' own."""

import gc
import logging

import jax
import peft
import pytest
import tiny
import torch
from transformers import DynamicCache, StoppingCriteria
from transformers.generation import BaseStreamer
from transformers.models.llama import modeling_llama

import torch_tpu_bridge as ttb

IDS = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11], [0, 0, 0, 0, 12]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "pad_token_id": 0, "max_new_tokens": 6}
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}
OFTEN = [*range(1, tiny.VOCAB, 3)]  # as end tokens, these stop the sequences at different steps


class Recorder(BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


class AfterEven(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 2 == 0


@pytest.fixture(scope="module")
def pair():
    module = tiny.make_module()
    return module, ttb.compile(module)


@pytest.fixture
def reasons(caplog):
    """Why calls took the general path."""
    caplog.set_level(logging.INFO, "torch_tpu_bridge")
    return lambda: [record.getMessage() for record in caplog.records if "general path" in record.getMessage()]


def outcome(model, **options):
    """The result, what was streamed, and the generator's next number."""
    streamer = Recorder()
    torch.manual_seed(3)
    return model.generate(**options, streamer=streamer).tolist(), streamer.seen, torch.rand(1).item()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"eos_token_id": OFTEN},
        {"eos_token_id": OFTEN, "min_new_tokens": 3},
        {"stopping_criteria": [AfterEven()]},
        {"stopping_criteria": [AfterEven()], "eos_token_id": 2},
        SAMPLED | {"num_return_sequences": 3},
        SAMPLED | {"eos_token_id": OFTEN, "max_new_tokens": 30},
        SAMPLED | {"no_repeat_ngram_size": 1, "typical_p": 0.8, "eos_token_id": OFTEN},
        {"bad_words_ids": [[token] for token in OFTEN]},
        {"input_ids": IDS[1:2].repeat(1, 8), "attention_mask": None, "num_return_sequences": 2, "do_sample": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_results_streams_and_random_draws_are_transformers(pair, reasons, options):
    module, compiled = pair
    assert outcome(compiled, **PADDED | options) == outcome(module, **PADDED | options)
    assert not reasons()


def test_other_lengths_and_new_weights_compile_nothing(pair):
    module, compiled = pair
    compiled.generate(**PADDED)
    tiny.sharpened(module)
    options = PADDED | {"input_ids": IDS[:, 1:], "attention_mask": PADDED["attention_mask"][:, 1:], "max_new_tokens": 9}
    with tiny.counted() as events:
        assert outcome(compiled, **options) == outcome(module, **options)
    assert not events["backend_compile"]


def test_a_call_that_fails_leaves_the_model_usable(pair):
    module, compiled = pair
    with pytest.raises(ZeroDivisionError):
        compiled.generate(**PADDED, stopping_criteria=[lambda *_: 1 / 0])
    assert outcome(compiled, **PADDED) == outcome(module, **PADDED)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"attention_mask": (IDS.flip(1) > 0).long()}, "not all on the left"),
        (lambda: {"position_ids": torch.arange(5).expand(3, 5) * 2}, "positions"),
        (lambda: {"past_key_values": DynamicCache()}, "Transformers' cache"),
        (lambda: {"inputs_embeds": torch.ones(3, 5, 48)}, "inputs_embeds"),
    ],
)
def test_what_the_engine_cannot_reproduce_takes_the_general_path(pair, reasons, options, reason):
    module, compiled = pair
    one = PADDED | {"max_new_tokens": 1}
    assert outcome(compiled, **one | options()) == outcome(module, **one | options())
    assert reason in reasons()[0]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.e2e)])
def test_forward_and_generate_share_the_weights_and_no_cache_outlives_a_call(devices, reasons):
    module = tiny.make_module("mixtral", hidden_size=64, intermediate_size=512, num_local_experts=4)
    module.set_experts_implementation("grouped_mm")
    gc.collect()
    before = jax.live_arrays()
    compiled = ttb.compile(module, tensor_parallel=devices)
    for _ in range(2):
        torch.testing.assert_close(compiled(IDS).logits, module(IDS).logits, atol=1e-3, rtol=0)
        assert outcome(compiled, **PADDED) == outcome(module, **PADDED)
    assert not reasons()
    gc.collect()
    held = sum(array.nbytes for array in jax.live_arrays() if not any(array is old for old in before))
    assert 1 <= held / sum(parameter.nbytes for parameter in module.parameters()) < 1.05


@pytest.mark.e2e
def test_a_peft_model_is_paged_with_its_adapter_and_without(reasons):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    module = peft.get_peft_model(tiny.make_module(), config).eval()
    compiled = ttb.compile(module)
    adapted = outcome(module, **PADDED)
    assert outcome(compiled, **PADDED) == adapted
    with module.disable_adapter():
        assert outcome(compiled, **PADDED) == outcome(module, **PADDED) != adapted
    assert not reasons()


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("gpt2", marks=pytest.mark.long), "lfm2"])
def test_windows_learned_positions_and_recurrent_states_outgrow_the_first_engine(family, reasons):
    changes = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else tiny.FAMILIES[family]
    module = tiny.make_module(family, **changes)
    compiled = ttb.compile(module)
    ids = torch.tensor(tiny.prompts(*[150] * 6)).clamp(1)
    ids[1, :100] = 0
    large = {"input_ids": ids, "attention_mask": (ids > 0).long(), "do_sample": True, "num_return_sequences": 3}
    for options in PADDED, PADDED | large:
        assert outcome(compiled, **options) == outcome(module, **options)
    assert not reasons()


@pytest.mark.e2e
def test_a_soft_prompt_is_not_dropped(reasons):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    module = peft.get_peft_model(tiny.make_module(num_hidden_layers=1), config).eval()
    two = PADDED | {"max_new_tokens": 2}
    assert outcome(ttb.compile(module), **two) == outcome(module, **two)
    assert reasons()


class SteeredWhenDecoding(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + 5 * (x.shape[1] == 1)


def with_own_attention(module, monkeypatch):
    original = modeling_llama.eager_attention_forward

    def ablated(*args, **kwargs):
        output, weights = original(*args, **kwargs)
        return output * torch.tensor([0.0, 1, 0, 1])[:, None], weights

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", ablated)
    return pytest.raises(ttb.UnsupportedError, match=r"would replace .*ablated")


def with_own_layer(module, monkeypatch):
    module.model.layers[0].mlp = SteeredWhenDecoding(module.model.layers[0].mlp)
    return pytest.warns(UserWarning, match=r"SteeredWhenDecoding.forward is traced once")


def with_patched_forward(module, monkeypatch):
    mlp = module.model.layers[0].mlp
    original = mlp.forward
    mlp.forward = lambda x: -original(x)
    return pytest.raises(ttb.UnsupportedError, match=r"layers.0.mlp is a plain function")


@pytest.mark.parametrize("edit", [with_own_attention, with_own_layer, with_patched_forward])
def test_a_users_own_code_takes_the_general_path_and_load_says_so(edit, monkeypatch, reasons):
    module = tiny.make_module(num_hidden_layers=1)
    from_load = edit(module, monkeypatch)
    two = PADDED | {"max_new_tokens": 2}
    assert outcome(ttb.compile(module), **two) == outcome(module, **two)
    assert "code of its own" in reasons()[0]
    with from_load:
        ttb.load(module, tensor_parallel=1)


def test_a_pretrained_model_has_no_code_of_its_own(tmp_path):
    from torch_tpu_bridge.tracing.user_code import unbound_forward, user_attention_or_experts, user_method

    for family in tiny.FAMILIES:
        module = type(tiny.save(tmp_path / family, family)).from_pretrained(tmp_path / family)
        module.gradient_checkpointing_enable()
        assert (user_method(module), user_attention_or_experts(module), unbound_forward(module)) == (None,) * 3
