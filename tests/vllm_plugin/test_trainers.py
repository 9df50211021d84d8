"""What RL frameworks call: log-probability modes, sleep, and new weights. The answers are eager PyTorch's."""

import gc
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import serving
import tiny
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.torch import load_file, save_file
from serving import completions, generate, greedy
from transformers import TopKLogitsWarper, TopPLogitsWarper

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e
PROMPTS = tiny.prompts(21, 5)
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
MOE = tiny.FAMILIES["qwen3_moe"] | {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("policy"), "qwen3_moe", **MOE)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    options = {"enforce_eager": False, "enable_sleep_mode": True, "logprobs_mode": "processed_logprobs"}
    options |= {"weight_transfer_config": {"backend": "safetensors"}, "tensor_parallel_size": 2}
    gc.collect()
    others = set(map(id, jax.live_arrays()))
    with serving.serve(folder, **serving.QUICK | options) as llm:
        llm.others = others
        yield llm


@pytest.fixture
def llm(engine):
    yield engine
    engine.collective_rpc("reload_weights")


def assert_as(llm, module):
    tiny.assert_greedy(module, PROMPTS, completions(generate(llm, PROMPTS, greedy(3))), 3)


def load_weights(llm, pairs):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights(pairs)


def bytes_in(llm, memory_kind):
    arrays = (x for x in jax.live_arrays() if id(x) not in llm.others and x.sharding.memory_kind == memory_kind)
    return sum(array.nbytes for array in arrays)


def assert_mode(llm, module, mode):
    """A request with every kind of processing, beside a greedy one that has none."""
    options = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "logit_bias": {7: 3.0}, "presence_penalty": 0.5}
    params = [greedy(6, logprobs=3, prompt_logprobs=0, seed=1, **options), greedy(6, logprobs=3)]
    prompts = [PROMPTS[0] * 2, PROMPTS[1]]
    for prompt, result, is_processed in zip(prompts, generate(llm, prompts, params), [True, False], strict=True):
        tokens = list(result.outputs[0].token_ids)
        with torch.no_grad():
            logits = module(torch.tensor([prompt + tokens])).logits[0]
        final = (lambda x: x) if mode.endswith("logits") else (lambda x: x.log_softmax(-1))
        for at, reported in enumerate(result.outputs[0].logprobs):
            row = logits[len(prompt) - 1 + at].clone()
            if is_processed and mode.startswith("processed"):
                row[7] += 3
                row[list(set(tokens[:at]))] -= 0.5
                (row,) = TopPLogitsWarper(0.9)(None, TopKLogitsWarper(9)(None, row[None] / 0.7))
            want = final(row)
            assert {token: each.logprob for token, each in reported.items()} == pytest.approx(
                {token: want[token].item() for token in reported}, abs=1e-3
            )
            assert want.argmax().item() in reported
        if is_processed:
            got = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
            assert got == pytest.approx(final(logits)[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3)


def test_processed_logprobs_are_those_that_were_sampled_from(llm, folder):
    with tiny.counted() as events:
        assert_mode(llm, tiny.eager(folder), "processed_logprobs")
    assert not events["backend_compile"]


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_the_modes_that_give_logits(llm, folder, mode, monkeypatch):
    monkeypatch.setattr(serving.runner(llm).step.sampler, "logprobs_mode", mode)
    assert_mode(llm, tiny.eager(folder), mode)


@pytest.mark.long
def test_processed_logprobs_with_speculation(folder):
    with serving.serve(folder, **serving.QUICK, logprobs_mode="processed_logprobs", speculative_config=NGRAM) as llm:
        assert_mode(llm, tiny.eager(folder), "processed_logprobs")


def test_sleep_frees_the_devices_and_waking_compiles_nothing(llm, folder):
    module = tiny.eager(folder)
    weights = 4 * module.num_parameters()
    assert_as(llm, module)
    with tiny.counted() as events:
        llm.sleep(1)
        assert bytes_in(llm, "device") < weights / 100
        assert bytes_in(llm, "pinned_host") >= weights
        llm.wake_up(["weights"])
        assert weights <= bytes_in(llm, "device") < 2 * weights
        llm.wake_up(["kv_cache"])
        assert_as(llm, module)

        llm.sleep(2)
        assert bytes_in(llm, "device") + bytes_in(llm, "pinned_host") < weights / 100
        with pytest.raises(ttb.InputError, match="asleep"):
            load_weights(llm, [("model.norm.weight", torch.ones(48))])
        llm.wake_up()
        *most, last = tiny.sharpened(module).named_parameters()
        for name, parameter in most:
            assert load_weights(llm, [(name, parameter.data)]) == {name}
        (failed,) = generate(llm, PROMPTS[:1], greedy(1))
        assert f"1 weight(s) are lacking since a sleep at level 2 or an unfinished update, such as {last[0]}" in str(
            failed
        )
        load_weights(llm, [last])
        assert_as(llm, module)
    assert not events["backend_compile"]


def test_a_checkpoint_is_reloaded_whole_or_not_at_all(llm, folder, tmp_path):
    other = tiny.sharpened(tiny.eager(folder))
    other.save_pretrained(tmp_path)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
    assert_as(llm, other)
    save_file({"model.norm.weight": torch.ones(48)}, tmp_path / "model.safetensors")
    with pytest.raises(ttb.CheckpointError, match="Weights are missing"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
    assert_as(llm, other)
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert_as(llm, tiny.eager(folder))


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), pytest.param("qwen3_moe", MOE, marks=pytest.mark.long)]
)
def test_vllms_own_class_sleeps_and_reloads_whole_or_not_at_all(tmp_path, family, settings):
    tiny.save(tmp_path, family, **settings)
    module = tiny.eager(tmp_path)
    file = tmp_path / "model.safetensors"
    saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
    unused = {"model.layers.0.self_attn.rotary_emb.cos_cached": torch.full((4,), 0.5)}
    save_file(saved | unused, file)
    with serving.serve(tmp_path, **serving.QUICK) as llm:
        assert serving.runner(llm).step.model.implementation.startswith("vLLM's")
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert_as(llm, module)
        for lacking in "model.layers.1.self_attn.k_proj.weight", "model.norm.weight":
            save_file({name: -tensor for name, tensor in saved.items() if name != lacking}, file)
            with pytest.raises(ttb.CheckpointError, match="Weights are missing"):
                llm.collective_rpc("reload_weights")
        assert_as(llm, module)


def test_weight_transfer_joins_experts_that_come_in_separate_calls(llm, folder, tmp_path):
    module = tiny.sharpened(tiny.eager(folder))
    module.save_pretrained(tmp_path)
    saved = list(load_file(tmp_path / "model.safetensors").items())
    assert any(".experts.1." in name for name, _ in saved)
    for part in 0, 1:
        save_file(dict(saved[part::2]), tmp_path / str(part))
    with pytest.raises(ttb.InputError, match="start_weight_update first"):
        llm.collective_rpc("update_weights", args=({"files": []},))
    llm.collective_rpc("init_weight_transfer_engine", args=({},))
    llm.collective_rpc("start_weight_update")
    llm.collective_rpc("update_weights", args=({"files": [str(tmp_path / "0")]},))
    assert "are lacking" in str(generate(llm, PROMPTS[:1], greedy(1)))
    llm.collective_rpc("update_weights", args=({"files": [str(tmp_path / "1")]},))
    llm.collective_rpc("finish_weight_update")
    assert_as(llm, module)

    # An update that stops halfway is mended by a whole one.
    llm.collective_rpc("start_weight_update")
    llm.collective_rpc("update_weights", args=({"files": [str(tmp_path / "0")]},))
    llm.collective_rpc("sync_weights", args=(module,))
    assert_as(llm, module)
    with pytest.raises(ttb.InputError, match="nothing cannot be read"):
        llm.collective_rpc("update_weights", args=({"files": [str(tmp_path / "nothing")]},))


def test_jax_arrays_are_resharded_on_the_devices(llm, folder):
    module = tiny.sharpened(tiny.eager(folder))
    mesh = Mesh(np.array(jax.devices()[:4][::-1]), ("fsdp",))

    def sharded(tensor):
        spec = PartitionSpec(*[None] * (tensor.ndim - 1), "fsdp" if tensor.shape[-1] % 4 == 0 else None)
        return jax.device_put(tensor.numpy().copy(), NamedSharding(mesh, spec))

    arrays = {name: sharded(tensor) for name, tensor in module.state_dict().items()}
    store = serving.runner(llm).step.model.param_store
    with (
        mock.patch("torch_tpu_bridge.weights.updates.to_torch", side_effect=AssertionError),
        mock.patch("torch_tpu_bridge.weights.loader.to_torch", side_effect=AssertionError),
    ):
        llm.collective_rpc("sync_weights", args=(arrays,))
        with tiny.counted() as events:
            llm.collective_rpc("sync_weights", args=(arrays,))
    assert not events["backend_compile"]
    embeddings = arrays["lm_head.weight"]
    for bad, message in (embeddings + 1, "tied"), (embeddings * np.nan, "NaN"):
        with pytest.raises(ValueError, match=message):
            llm.collective_rpc("sync_weights", args=(arrays | {"lm_head.weight": bad},))
    for array in arrays.values():
        array.delete()
    assert_as(llm, module)
    checksums = store.checksums(store.placements)
    llm.collective_rpc("sync_weights", args=(module.state_dict(),))
    assert store.checksums(store.placements) == checksums


GRPO = """
import copy, functools, sys, datasets, torch, trl
from trl.generation import vllm_generation

if sys.argv[3] != "auto":  # TRL leaves the dtype to vLLM, which takes bfloat16
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, dtype=sys.argv[3])

class Checked(trl.GRPOTrainer):
    earlier = None

    @torch.no_grad()
    def gap(self, model, batch):
        tokens, masks = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        own = self._get_per_token_logps_and_entropies(model, tokens, masks, batch["completion_ids"].shape[1])[0]
        return ((batch["sampling_per_token_logps"] - own) * batch["completion_mask"]).abs().max().item()

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        stale = self.gap(self.earlier, batch) if self.earlier else "inf"
        sys.stdout.write(f"CHECKED {self.gap(self.model, batch)} {stale}\\n")
        self.earlier = copy.deepcopy(self.model)
        return batch

settings = trl.GRPOConfig(
    sys.argv[2], use_cpu=True, bf16=False, use_vllm=True, vllm_mode="colocate", vllm_enable_sleep_mode=True,
    vllm_max_model_length=16, max_completion_length=6, num_generations=4, per_device_train_batch_size=4, max_steps=3,
    temperature=0.8, learning_rate=0.01, report_to="none", save_strategy="no", model_init_kwargs={"dtype": "float32"},
)
prompts = datasets.Dataset.from_dict({"prompt": ["The sky is", "One, two,"] * 4})
reward = lambda completions, **_: [float(len(text)) for text in completions]
Checked(sys.argv[1], reward, settings, train_dataset=prompts).train()
"""


@pytest.mark.parametrize(
    ("processes", "dtype", "tolerance"), [(1, "auto", 0.1), pytest.param(2, "float32", 1e-3, marks=pytest.mark.long)]
)
def test_trl_runs_grpo_unmodified_and_both_sides_agree_after_each_update(processes, dtype, tolerance, tmp_path):
    pytest.importorskip("trl")
    tiny.save_with_tokenizer(tmp_path / "policy", "qwen3", tie_word_embeddings=True, sliding_window=None)
    (script := tmp_path / "grpo.py").write_text(GRPO)
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher * (processes > 1), script, tmp_path / "policy", tmp_path / "out", dtype]
    environment = os.environ | {"MODEL_IMPL_TYPE": "vllm", "JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert not done.returncode, done.stderr[-5000:]
    checks = [line.partition("CHECKED")[2].split() for line in done.stdout.splitlines() if "CHECKED" in line]
    assert len(checks) == 3 * processes
    assert max(float(gap) for gap, _ in checks) < tolerance
    assert min(float(stale) for _, stale in checks) > 0.5  # the policy before the update would not pass
