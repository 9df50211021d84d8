"""Checkpoints with an MTP layer under the published names, eager drafts as oracles, and a check of served drafts."""

import copy
import re
from contextlib import contextmanager
from unittest import mock

import hybrids
import numpy as np
import packers
import serving
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

OPTIONS = serving.QUICK | {"disable_log_stats": False}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_ROUTED |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_HYBRID = hybrids.KINDS["qwen3_next"] | {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "deepseek_v3": _ROUTED | _LATENT | {"num_key_value_heads": 4},
    "glm4_moe": _ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True, "mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": _HYBRID | {"mtp_num_hidden_layers": 1},
    "qwen3_next": _HYBRID,
}


def save_with_mtp(folder, family):
    """A few of the head's rows outweigh the rest, so that the target accepts some of a random layer's drafts."""
    module = tiny.make_module(family, **packers.SIZES | FAMILIES[family])
    module.lm_head.weight.data[10:12] *= 8
    module.lm_head.weight.data[12:14] = -module.lm_head.weight.data[10:12]
    module.save_pretrained(folder)
    add_mtp(folder, module.config)


def add_mtp(folder, config):
    """The layer is the last one of another model like it, which has attention and any experts."""
    torch.manual_seed(5)
    tiny.sharpened(AutoModelForCausalLM.from_config(copy.deepcopy(config))).save_pretrained(folder / "donor")
    donor = load_file(folder / "donor" / "model.safetensors")
    layer = {key.partition("layers.1.")[2]: x for key, x in donor.items() if "layers.1." in key}
    size = config.hidden_size
    projection = torch.randn(size, 2 * size) * 0.15
    norms = 1 + 0.3 * torch.randn(3, size)
    if config.model_type.startswith("qwen"):
        names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        saved = {f"mtp.{name}.weight": x for name, x in zip(names, [projection, *norms - 1], strict=True)}
        packers.edit(folder, saved | {f"mtp.layers.0.{key}": x for key, x in layer.items()})
        return
    own = load_file(folder / "model.safetensors")
    names = "eh_proj", "enorm", "hnorm", "shared_head.norm", "embed_tokens", "shared_head.head"
    tensors = projection, *norms, own["model.embed_tokens.weight"], own["lm_head.weight"]
    layer |= {f"{name}.weight": x for name, x in zip(names, tensors, strict=True)}
    packers.edit(folder, {f"model.layers.2.{key}": x for key, x in layer.items()}, num_nextn_predict_layers=1)


def in_block_fp8(folder):
    """Quantize as DeepSeek-V3 is. Return the eager model and the MTP oracle that the checkpoint stands for."""
    config, pack = packers.fp8((16, 16))()
    packed = {}
    plain = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if re.search(r"(self_attn|mlp)\..*_proj", key):
            parts, plain[key] = pack(key, weight)
            packed |= parts
    packers.edit(folder, plain)
    eager = eager_mtp(folder)
    packers.edit(folder, packed, quantization_config=config)
    return eager


def eager_mtp(folder):
    """The eager model, and an oracle for `checking` that is Transformers' `MtpModel`, loaded by its own rules."""
    target = tiny.eager(folder)
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\.", r"^mtp"]  # its own are the published numbers
    is_qwen = target.config.model_type.startswith("qwen")
    if is_qwen:
        target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"], "name_or_path": str(folder)})
    mtp = MtpModel.from_pretrained(target).eval()

    @torch.no_grad()
    def oracle(tokens, count):
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        ids = tokens[1:]
        found = []
        for _ in range(count):
            positions = torch.arange(1, len(ids) + 1)[None]
            last = mtp.forward_layer(0, states, positions, None, input_ids=torch.tensor([ids]))[:, -1:]
            found.append(mtp.shared_head(last)[0, 0])
            states = torch.cat([states, last], 1)
            ids = [*ids, int(found[-1].argmax())]
        return torch.stack(found)

    return target, oracle


def eager_draft(module):
    """An oracle for `checking`: the module, decoding greedily with no cache."""

    @torch.no_grad()
    def oracle(tokens, count):
        found = []
        for _ in range(count):
            found.append(module(torch.tensor([tokens]), use_cache=False).logits[0, -1])
            tokens = [*tokens, int(found[-1].argmax())]
        return torch.stack(found)

    return oracle


def speculation(llm):
    return next(feature for feature in serving.runner(llm).features if feature.draft)


def counts(llm):
    """How many draft tokens were accepted, and of how many."""
    values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")]


@contextmanager
def checking(llm, oracle):
    """Hold the logits of every proposal within this against `oracle(tokens, count)`. Give the sequences' lengths."""
    feature = speculation(llm)
    run = feature._run
    propose = feature.propose
    logits = []
    seen = []

    def run_and_keep_logits(*args):
        output, tokens = run(*args)
        logits.append(np.array(output.logits))
        return output, tokens

    def propose_and_note(running, requests, ready):
        logits.clear()
        drafts = propose(running, requests, ready)
        for later_row, row in enumerate(row for row, own in enumerate(drafts) if own):
            own = [logits[0][row], *(each[later_row] for each in logits[1:])]
            seen.append((list(requests[row].tokens), drafts[row], own))
        return drafts

    lengths = []
    with mock.patch.multiple(feature, _run=run_and_keep_logits, propose=propose_and_note):
        yield lengths
    assert seen
    for tokens, drafts, got in seen:
        want = oracle(tokens, len(drafts))
        np.testing.assert_allclose(got, want, 2e-3, 2e-3)
        assert drafts == want.argmax(1).tolist()
        lengths.append(len(tokens))


def assert_greedy(llm, module, batch, count):
    results = serving.generate(llm, batch, serving.greedy(count))
    tiny.assert_greedy(module, batch, serving.completions(results), count)
    return results


def assert_right_under_pressure(llm, module, oracle):
    """With chunked prefill, cached prefixes, and a sequence that reaches the greatest length."""
    first, second, third = tiny.prompts(37, 3, 56)
    with checking(llm, oracle):
        assert_greedy(llm, module, [first, second, third], 8)
        results = assert_greedy(llm, module, [first[:35] + second, first[:32] + second], 6)
    assert results[0].num_cached_tokens
    accepted, drafted = counts(llm)
    assert 0 < accepted < drafted
    serving.assert_nothing_leaked(llm)


def preemptions(llm):
    return next(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")
