import logging
import math

import pytest
import serving
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.config import LoggingConfig
from vllm.logger import configure_logging_if_needed
from vllm.model_executor.models.registry import _LazyRegisteredModel

import torch_tpu_bridge as ttb
from torch_tpu_bridge import vllm_plugin
from torch_tpu_bridge.vllm_plugin.models.streaming import WeightStreamer


def start(folder, **options):
    return serving.serve(folder, **serving.QUICK | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True, "runner": "pooling"}, "--enable-lora is not supported with a pooling model"),
        (
            {
                "speculative_config": {
                    "method": "ngram",
                    "num_speculative_tokens": 2,
                    "rejection_sample_method": "block",
                }
            },
            "rejection_sample_method",
        ),
        ({"kv_cache_dtype": "fp8_inc"}, "kv_cache_dtype is 'fp8_inc'"),
        ({"quantization": "awq"}, "quantization is 'awq'"),
        ({"quantization": "fp8_per_block"}, "--quantization-config"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "backend nccl is not supported"),
        ({"device_ids": [2, 3]}, "--device-ids names 2"),
        ({"device_ids": [8]}, "numbered from 0 to 7"),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}, "--kv-transfer-config"),
        ({"mamba_cache_dtype": "float32"}, "--mamba-cache-dtype"),
        ({"load_format": "fastsafetensors"}, "needs a GPU"),
        ({"load_format": "sharded_state"}, "only vLLM's own classes.*Could not find checkpoint files"),
        ({"block_size": 24}, "multiple of 16"),
        ({"tensor_parallel_size": 9}, "from 1 to the 8 cpu"),
        ({"num_gpu_blocks_override": 10**12}, "A cache of"),
    ],
)
def test_refuses_a_setting_that_it_would_not_honour(options, message, tmp_path):
    tiny.save(tmp_path)
    with pytest.raises((ttb.BridgeError, ValueError), match=message), start(tmp_path, **options):
        pass


def test_an_unknown_implementation_lists_the_valid_ones(tmp_path, monkeypatch):
    tiny.save(tmp_path)
    monkeypatch.setenv("MODEL_IMPL_TYPE", "jax")
    with pytest.raises(ValueError, match="one of vllm, auto, transformers, flax_nnx"), start(tmp_path):
        pass


def test_stands_aside_on_a_gpu_machine_unless_asked(monkeypatch):
    monkeypatch.setitem(serving.vllm.platforms.builtin_platform_plugins, "cuda", lambda: "a CUDA platform")
    assert vllm_plugin.register() is None
    monkeypatch.setenv("MODEL_IMPL_TYPE", "vllm")
    assert vllm_plugin.register().endswith("BridgePlatform")


@pytest.fixture
def vllm_log(caplog, monkeypatch):
    """`caplog`, with vLLM's records. Its logging is set up first, or a process's first engine would undo this."""
    configure_logging_if_needed(LoggingConfig())
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


def test_an_architecture_that_vllm_lacks_goes_to_the_generic_wrapper(tmp_path, vllm_log, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", "flax_nnx")
    module, batch = tiny.save(tmp_path, "biogpt"), tiny.prompts(5)
    with start(tmp_path) as llm:
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)
    (line,) = {record for record in vllm_log.records if "runs as" in record.message}
    assert "TransformersForCausalLM, since vLLM has no class" in line.message
    assert "No Flax override" in vllm_log.text


def test_an_architecture_whose_class_vllm_cannot_import_goes_to_the_generic_wrapper(tmp_path, vllm_log, monkeypatch):
    entry = _LazyRegisteredModel("gpu_kernels", "LlamaForCausalLM")
    monkeypatch.setitem(ModelRegistry.models, "LlamaForCausalLM", entry)
    module, batch = tiny.save(tmp_path), tiny.prompts(5)
    with start(tmp_path) as llm:
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)
    (line,) = {record for record in vllm_log.records if "runs as" in record.message}
    assert "TransformersForCausalLM, since vLLM's class cannot be imported" in line.message
    assert "No module named 'gpu_kernels'" in line.message


@pytest.mark.parametrize("impl", ["vllm", "transformers"])
def test_dummy_weights_need_only_a_config(impl, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    tiny.save(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").unlink()
    with start(tmp_path, load_format="dummy", dtype="bfloat16", block_size=32) as llm:
        (completion,) = serving.completions(serving.generate(llm, [[1, 2]], serving.greedy(3)))
        assert serving.runner(llm).step.limits.page_size == 32
    assert completion.logprobs == pytest.approx([-math.log(tiny.VOCAB)] * 3, abs=0.1)


@pytest.mark.parametrize("impl", ["vllm", "transformers"])
def test_a_streaming_format_loads_the_same_weights(impl, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    module, batch = tiny.save(tmp_path, "qwen3"), tiny.prompts(5)
    with start(tmp_path, load_format="runai_streamer") as llm:
        assert type(serving.runner(llm).step.model.module).__module__.startswith(impl)
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)


def test_says_what_it_does_not_take_as_given_and_shows_no_stale_weights(tmp_path, recwarn):
    tiny.save(tmp_path, "qwen3")
    options = {"dtype": "float16", "additional_config": {"layerloop": False}}
    with start(tmp_path, **options) as llm:
        kinds = llm.apply_model(lambda module: {(p.device.type, p.dtype) for p in module.parameters()})
        assert kinds == [{("meta", torch.bfloat16)}]
        assert len(serving.generate(llm, [[1, 2]], serving.greedy(3))[0].outputs[0].token_ids) == 3
    warned = " ".join(str(each.message) for each in recwarn)
    assert "not ['layerloop']" in warned
    assert "runs in bfloat16" in warned


def test_names_a_missing_part_of_a_fused_weight(tmp_path):
    tiny.save(tmp_path, "qwen3")
    file, missing = tmp_path / "model.safetensors", "model.layers.1.self_attn.k_proj.weight"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != missing}, file)
    with pytest.raises(ttb.CheckpointError, match=missing), start(tmp_path):
        pass


def test_says_by_how_much_a_model_is_too_large_before_reading_it(tmp_path):
    config = AutoConfig.for_model("qwen3", architectures=["Qwen3ForCausalLM"], num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    with pytest.raises(ttb.InputError, match="GiB too much"), start(tmp_path, gpu_memory_utilization=0.01):
        pass


def test_a_matrix_is_handed_over_as_soon_as_it_is_full_and_may_not_be_read_again():
    sent, matrix = {}, torch.empty(4, 3)
    with WeightStreamer({"matrix": matrix}, lambda name, tensor: sent.update({name: tensor.clone()})):
        matrix[2:].copy_(torch.ones(2, 3))
        matrix[2:].fill_(2)
        assert not sent
        matrix[:2].zero_()
        assert sent["matrix"].tolist() == [[0] * 3] * 2 + [[2] * 3] * 2
        with pytest.raises(ttb.UnsupportedError, match="reads matrix back"):
            matrix.t() * 2


def test_names_a_weights_file_that_is_only_a_pointer(tmp_path):
    tiny.save(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(OSError, match="Git LFS pointer"):
        serving.vllm.LLM(str(tmp_path), **serving.QUICK)


def test_reads_a_config_with_a_byte_order_mark_from_a_path_with_spaces(tmp_path):
    folder = tmp_path / "my model"
    module, batch = tiny.save(folder, "qwen3"), tiny.prompts(9)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    with serving.serve(folder, **serving.QUICK) as llm:
        assert llm.get_default_sampling_params().top_k == 7
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(2))), 2)
