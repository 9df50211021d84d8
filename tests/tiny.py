"""Tiny checkpoints with random weights, and eager PyTorch as their oracle."""

import re
import shutil
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial

import jax
import pytest
import remote_model
import torch
from jax.experimental import topologies
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 203
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "word_embed_proj_dim": 48,
    "intermediate_size": 70,
    "ffn_dim": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "sliding_window": 12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 7},
    "gemma3_text": ALTERNATING,
    "phi3": {"num_attention_heads": 6},
    "gpt2": {"num_attention_heads": 6, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_attention_heads": 3},
    "opt": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.5},
    "granite_swa": ALTERNATING,  # sinks
    "mixtral": {"num_local_experts": 5, "output_router_logits": True},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 18, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 5, **ALTERNATING},  # interleaved gate and up, with biases
}
_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}
LENGTH_DEPENDENT = {
    "dynamic": {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {
        "original_max_position_embeddings": 24,
        "sliding_window": None,
        "rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 24, **_FACTORS},
    },
}


long = partial(pytest.param, marks=pytest.mark.long)


def tpu_devices(topology):
    """Devices for `tpu_compiler` tests. As in the cloud, the two cores of a v4 or v5p chip are one device."""
    options = {"chip_config_name": "megacore"} if topology.startswith(("v4", "v5p")) else {}
    return topologies.get_topology_desc(platform="tpu", topology_name=topology, **options).devices


def eager(name):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def make_module(model_type="llama", **changes):
    defaults = AutoConfig.for_model(model_type)
    known = defaults.to_dict().keys() | defaults.attribute_map.keys()
    config = AutoConfig.for_model(model_type, **{k: v for k, v in SIZES.items() if k in known} | changes)
    torch.manual_seed(0)
    eagerly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return sharpened(AutoModelForCausalLM.from_config(config, dtype=torch.float32, **eagerly))


def sharpened(module):
    """Freshly initialised models attend almost evenly, which would hide a wrong mask."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * (0.15 if parameter.ndim > 1 else 0.05)
    module.generation_config = GenerationConfig()
    return module.eval()


def save(folder, model_type="llama", **changes):
    module = make_module(model_type, **changes)
    module.save_pretrained(folder)
    return module


@cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


def save_with_tokenizer(folder, model_type="llama", **changes):
    _tokenizer().save_pretrained(folder)
    return save(folder, model_type, vocab_size=len(_tokenizer()), **changes)


def save_adapter(base, folder, targets, seed=0, spread=0.1, **settings):
    """Return PEFT's own model, whose adapter is far from doing nothing."""
    import peft

    torch.manual_seed(seed)
    module = peft.get_peft_model(eager(base), peft.LoraConfig(target_modules=targets, **{"r": 4} | settings))
    with torch.no_grad():
        for parameter in (parameter for parameter in module.parameters() if parameter.requires_grad):
            parameter += torch.randn_like(parameter) * spread
    module.save_pretrained(folder)
    return module.eval()


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def eager_logprobs(module, tokens):
    """Row `i` is the distribution of token `i + 1`."""
    return module(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def assert_greedy(module, batch, completions, count):
    for prompt, completion in zip(batch, completions, strict=True):
        best = eager_logprobs(module, prompt + completion.token_ids)[len(prompt) - 1 : -1].max(-1)
        assert len(completion.token_ids) == count
        assert completion.token_ids == best.indices.tolist()
        assert completion.logprobs == pytest.approx(best.values.tolist(), abs=5e-4)


def assert_matches(model, module, lengths=(1, 14, 37), count=4):
    batch = prompts(*lengths)
    assert_greedy(module, batch, model.generate(batch, max_new_tokens=count, temperature=0), count)


def assert_two_sums_a_layer(step, family):
    """Each embedding table adds one, and the logits are gathered."""
    found = Counter(re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)", step.lower(16, 8).as_text()))
    bodies = 1 if step.model.model_spec.rounds else 2
    assert found == {"all_reduce": 2 * bodies + (2 if family in ("gpt2", "opt") else 1), "all_gather": 1}, found


def assert_as_generate(folder, batch, completions):
    """A fresh model for each prompt, since dynamic frequencies outlast a call."""
    for prompt, completion in zip(batch, completions, strict=True):
        options = {"max_new_tokens": len(completion.token_ids), "output_logits": True, "return_dict_in_generate": True}
        ids = torch.tensor([prompt])
        out = eager(folder).generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options)
        best = torch.cat(out.logits).log_softmax(-1).max(-1)
        assert completion.token_ids == best.indices.tolist()
        assert completion.logprobs == pytest.approx(best.values.tolist(), abs=5e-4)


def save_remote(folder, style):
    """A checkpoint that brings `remote_model.py` along."""
    config = remote_model.HomeMadeConfig(style, attn_implementation="eager")
    config.auto_map = {"AutoConfig": "own.HomeMadeConfig", "AutoModelForCausalLM": "own.HomeMadeForCausalLM"}
    torch.manual_seed(0)
    module = sharpened(remote_model.HomeMadeForCausalLM(config))
    module.save_pretrained(folder)
    shutil.copy(remote_model.__file__, folder / "own.py")
    return module


@contextmanager
def counted():
    """How often JAX traces and compiles."""
    events = Counter()

    def listen(event, *_, **__):
        events.update(name for name in ("jaxpr_trace", "backend_compile") if name in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
