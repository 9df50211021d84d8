"""n-gram and EAGLE-3 speculation, against the same engine without it and against eager PyTorch."""

import json

import numpy as np
import pytest
import serving
import tiny
import torch
from drafts import OPTIONS, counts
from safetensors.torch import save_file
from scipy.stats import chisquare
from transformers.models.llama import modeling_llama as llama
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

pytestmark = pytest.mark.e2e
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def test_lookup_keeps_every_token_and_the_distribution(tmp_path):
    module, few = tiny.save(tmp_path, "qwen3"), [5, 6, 7]
    batch = [few * 3 + [5], *tiny.prompts(1, 21, 50)] * 3
    has_adjustments = {"allowed_token_ids": [*few, 8], "frequency_penalty": 0.7, "repetition_penalty": 1.3, "seed": 1}
    params = [serving.greedy(20)] * 4 + [serving.greedy(20, temperature=0.6, seed=2, top_k=3)] * 4
    params += [serving.greedy(20, temperature=1, **has_adjustments)] * 4
    with serving.serve(tmp_path, **OPTIONS) as llm:
        want = serving.completions(serving.generate(llm, batch, params))
    with serving.serve(tmp_path, **OPTIONS, speculative_config=NGRAM, num_gpu_blocks_override=8) as llm:
        for got, each in zip(serving.completions(serving.generate(llm, batch, params)), want, strict=True):
            assert (got.token_ids, got.logprobs) == (each.token_ids, pytest.approx(each.logprobs, abs=5e-4))
        before = counts(llm)
        assert 0 < before[0] < before[1]
        draws = [SamplingParams(max_tokens=3, allowed_token_ids=few, temperature=2, seed=seed) for seed in range(400)]
        seen = np.zeros((3, 3))
        for result in serving.generate(llm, [few * 2] * len(draws), draws):
            seen[result.outputs[0].token_ids[0] - 5, result.outputs[0].token_ids[1] - 5] += 1
        assert counts(llm)[0] > before[0] + 50
        serving.assert_nothing_leaked(llm)
    odds = [
        (tiny.eager_logprobs(module, few * 2 + more)[-1, few] / 2).double().softmax(0) for more in ([], [5], [6], [7])
    ]
    assert chisquare(seen.ravel(), (odds[0][:, None] * torch.stack(odds[1:])).ravel() * 400).pvalue > 0.01


def test_guesses_obey_a_grammar(tmp_path):
    tiny.save_with_tokenizer(tmp_path)
    params = SamplingParams(
        temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex="(a,b;|b,a;){5}")
    )
    texts = []
    for options in {}, {"speculative_config": NGRAM}:
        with serving.serve(tmp_path, **OPTIONS | {"skip_tokenizer_init": False}, **options) as llm:
            texts.append([each.outputs[0].text for each in llm.generate(["a,b;b,a;a,b;", "b,a;"], params)])
            assert not options or counts(llm)[0]
    assert texts[0] == texts[1]


def save_draft(folder, target):
    """As EAGLE-3's authors publish one: a `midlayer`, a smaller vocabulary, and no embeddings."""
    shapes = {"fc": (48, 144), "lm_head": (64, 48), "norm": (48,)}
    layer = {"self_attn.q_proj": (64, 96), "self_attn.k_proj": (32, 96), "self_attn.v_proj": (32, 96)}
    layer |= {
        "self_attn.o_proj": (48, 64),
        "mlp.gate_proj": (70, 48),
        "mlp.up_proj": (70, 48),
        "mlp.down_proj": (48, 70),
    }
    layer |= dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], (48,))
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    saved = {f"{name}.weight": torch.randn(shape) * 0.15 + (len(shape) == 1) for name, shape in shapes.items()}
    saved["lm_head.weight"][10] *= 1000
    saved["lm_head.weight"][11] = -saved["lm_head.weight"][10]
    kept = torch.arange(64) * 3
    saved |= {"d2t": kept - torch.arange(64), "t2d": torch.isin(torch.arange(tiny.VOCAB), kept)}
    folder.mkdir()
    save_file(saved, folder / "model.safetensors")
    config = target.config.to_dict() | {"num_hidden_layers": 1, "draft_vocab_size": 64}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle3"]}))
    return saved


@torch.no_grad()
def draft_logits(saved, target, tokens, count):
    """Written from the paper, with no cache. Return the logits for each of `count` greedy guesses."""

    def linear(name, x):
        return x @ saved[f"{name}.weight"].T

    def norm(name, x):
        return torch.rms_norm(x, [48], saved[f"{name}.weight"], target.config.rms_norm_eps)

    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    states, ids, found = linear("fc", torch.cat([states[n] for n in (2, 4, 5)], -1)), tokens[1:], []
    for _ in range(count):
        embedded = norm("midlayer.input_layernorm", target.model.embed_tokens(torch.tensor([ids])))
        x = torch.cat([embedded, norm("midlayer.hidden_norm", states)], -1)
        q, k, v = (linear(f"midlayer.self_attn.{n}_proj", x).unflatten(-1, (-1, 16)).transpose(1, 2) for n in "qkv")
        q, k = llama.apply_rotary_pos_emb(q, k, *target.model.rotary_emb(x, torch.arange(len(ids))[None]))
        x = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = states + linear("midlayer.self_attn.o_proj", x.transpose(1, 2).flatten(2))
        gate, up = (
            linear(f"midlayer.mlp.{n}_proj", norm("midlayer.post_attention_layernorm", x)) for n in ("gate", "up")
        )
        x = x + linear("midlayer.mlp.down_proj", torch.nn.functional.silu(gate) * up)
        found.append(linear("lm_head", norm("norm", x))[0, -1])
        states, ids = torch.cat([states, x[:, -1:]], 1), [*ids, 3 * int(found[-1].argmax())]
    return torch.stack(found)


def test_nan_under_eagle_fails_only_the_request_whose_own_token_gives_it(tmp_path):
    """The draft always guesses 30 or 33, whose embeddings are NaN."""
    module, batch = tiny.make_module(num_hidden_layers=8), tiny.prompts(9, 4)
    module.model.embed_tokens.weight.data[[30, 33]] = torch.nan
    module.lm_head.weight.data[[30, 33]] = 0
    module.save_pretrained(tmp_path / "target")
    save_draft(tmp_path / "draft", module)
    config = {"method": "eagle3", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    with serving.serve(tmp_path / "target", **OPTIONS, speculative_config=config) as llm:
        failed, *others = serving.generate(llm, [[5, 30], *batch], serving.greedy(5))
        serving.assert_nothing_leaked(llm)
    assert (failed.outputs[0].finish_reason, "NaN" in failed.outputs[0].stop_reason) == ("error", True)
    tiny.assert_greedy(module, batch, serving.completions(others), 5)


def test_an_eagle_draft_has_the_papers_logits_and_changes_no_token(tmp_path, monkeypatch):
    module, batch = tiny.save(tmp_path / "target", num_hidden_layers=8), tiny.prompts(21, 4, 59)
    saved = save_draft(tmp_path / "draft", module)
    config = {"method": "eagle3", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    options = OPTIONS | {"speculative_config": config, "tensor_parallel_size": 2, "enforce_eager": False}
    with serving.serve(tmp_path / "target", **options) as llm, tiny.counted() as events:
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(5))), 5)
        runner, logits = serving.runner(llm), []
        assert runner.step.model.model_spec.rounds == [2, 2, 3]
        eagle = runner.features.enabled[0]
        run, propose, checked = eagle._run, eagle.propose, []

        def check(running, sequences, ready):
            logits.clear()
            drafts = propose(running, sequences, ready)
            for row, s in sequences.items() if ready.all() else ():
                want = draft_logits(saved, module, s.tokens, 3)
                np.testing.assert_allclose([each[row] for each in logits], want, 2e-3, 2e-3)
                assert drafts[row] == (3 * want.argmax(1)).tolist()
                checked.append(len(s.tokens))
            return drafts

        def run_and_keep_logits(*args):
            output, tokens = run(*args)
            logits.append(np.array(output.logits))
            return output, tokens

        monkeypatch.setattr(eagle, "_run", run_and_keep_logits)
        monkeypatch.setattr(eagle, "propose", check)
        llm.reset_prefix_cache()
        # The draft can only guess these two, and the target can only choose them.
        serving.generate(llm, batch[:2], serving.greedy(24, allowed_token_ids=[30, 33]))
        assert 0 < counts(llm)[0] < counts(llm)[1]
        assert len(checked) > 10
        assert not events["backend_compile"]
