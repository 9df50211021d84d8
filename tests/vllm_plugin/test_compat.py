"""Tests of vLLM without our patches. Each fails once the patches that it names are no longer needed."""

import inspect
from types import SimpleNamespace

import pytest
import serving
import torch
import unpatched
from transformers import AutoConfig
from vllm.compilation.decorators import support_torch_compile
from vllm.config import KVTransferConfig, LoadConfig, LoRAConfig, VllmConfig
from vllm.config import model as model_config
from vllm.config import parallel as parallel_config
from vllm.engine import arg_utils
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import Platform, current_platform
from vllm.transformers_utils.config import get_config
from vllm.utils import torch_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import async_llm, core, input_processor, llm_engine, output_processor
from vllm.v1.executor import ray_env_utils, ray_executor_v2, ray_utils
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from torch_tpu_bridge import compat


def platform_hooks(*words):
    return [name for name in dir(Platform) if all(word in name for word in words)]


def test_vllm_still_checks_the_heads_before_the_platform_is_asked():
    """Once this fails, `compat.allow_any_head_count` can go."""
    source = inspect.getsource(VllmConfig.__post_init__)
    hooks = "apply_config_platform_defaults", "check_and_update_config"
    assert source.index("verify_with_parallel_config") < min(map(source.index, hooks))
    verify = unpatched.function(model_config, "ModelConfig", "verify_with_parallel_config")
    three_heads = SimpleNamespace(model_arch_config=SimpleNamespace(total_num_attention_heads=3))
    with pytest.raises(ValueError, match="must be divisible"):
        verify(three_heads, SimpleNamespace(tensor_parallel_size=2, enable_hc_sp=False))


def test_the_config_still_does_not_say_whether_it_is_a_servers():
    """Once this fails, `compat.before_engine_config` can go."""
    assert "usage_context" not in inspect.getsource(inspect.getmodule(VllmConfig))


def test_the_transfer_config_still_has_no_kv_ip():
    """Once this fails, `compat.accept_kv_ip` can go."""
    with pytest.raises(ValueError, match="kv_ip"):
        KVTransferConfig(kv_ip="127.0.0.1")


def test_a_scheduler_still_cannot_clear_its_cache_during_a_transfer():
    """Once this fails, `compat.let_connectors_settle` can go."""
    assert "waiting for remote KV transfer" in inspect.getsource(inspect.unwrap(Scheduler.reset_prefix_cache))


def test_a_platform_still_cannot_give_its_batch_defaults():
    """Once this fails, `compat.set_batch_defaults` can go."""
    assert "def get_batch_defaults" in inspect.getsource(arg_utils.EngineArgs)
    assert not platform_hooks("batch", "default")


def test_vllm_still_checks_a_quantization_against_its_own_methods():
    """Once this fails, `compat.leave_quantization_to_us` can go."""
    with pytest.raises(ValueError, match="Invalid quantization method"):
        get_quantization_config("int4")
    assert platform_hooks("quant") == ["supported_quantization", "verify_quantization"]  # they only narrow its list


def test_vllm_still_quantizes_the_cache_of_a_modelopt_checkpoint_unasked():
    """Once this fails, `compat.leave_the_cache_unquantized` can go."""
    config = SimpleNamespace(quantization_config={"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"})
    assert torch_utils.resolve_kv_cache_dtype_string("auto", SimpleNamespace(hf_config=config)).startswith("fp8")


def test_vllm_still_prefers_mistrals_layout_and_asks_no_platform():
    """Once this fails, `compat.read_model_configs_through` can go."""
    source = inspect.getsource(get_config)
    assert source.index("is_mistral_model_repo") < source.index("HF_CONFIG_NAME")
    assert "platform" not in source + unpatched.source(arg_utils, "EngineArgs", "create_model_config")


def test_vllm_still_asks_only_its_own_class_whether_it_takes_lora():
    """Once this fails, `compat.allow_adapters` can go."""

    class Config:
        is_lora_supported = unpatched.function(model_config, "ModelConfig", "is_lora_supported")
        _model_info = SimpleNamespace(supports_lora=False)
        runner_type = "generate"
        architecture = model = "any"

    with pytest.raises(ValueError, match="LoRA is not supported"):
        LoRAConfig().verify_with_model_config(Config())
    assert not platform_hooks("lora")


def test_vllm_still_steps_the_replicas_of_any_moe_together():
    """Once this fails, `compat.run_replicas_independently` can go."""
    source = unpatched.source(core, "EngineCoreProc", "run_engine_core")
    assert "if data_parallel and vllm_config.model_config.is_moe:" in source
    assert "platform" not in unpatched.source(model_config, "ModelConfig", "is_moe")


def test_vllm_still_inspects_every_model_in_a_new_interpreter():
    """Once this fails, `compat.inspect_models_in_process` can go."""
    source = inspect.getsource(registry._LazyRegisteredModel.inspect_model_cls)
    assert "_run_in_subprocess" in source
    assert "platform" not in source


def test_vllm_still_turns_away_a_model_whose_attention_is_inline():
    """Once this fails, `compat.accept_any_causal_model` can go."""
    resolve = type(registry.ModelRegistry)._try_resolve_transformers  # the patch is on the instance
    config = SimpleNamespace(hf_config=AutoConfig.for_model("xglm"), trust_remote_code=False, model_impl="transformers")
    with pytest.raises(ValueError, match="not compatible with vLLM"):
        resolve(registry.ModelRegistry, "XGLMForCausalLM", config)


def test_vllm_still_gives_up_on_a_model_whose_class_cannot_be_imported():
    """Once this fails, `compat.pass_over_model_classes` can go."""
    models = registry._ModelRegistry(dict(registry.ModelRegistry.models))  # the patch is on the other instance
    models.register_model("LlamaForCausalLM", "no_such_module:LlamaForCausalLM")
    with pytest.raises(ValueError, match="failed to be inspected"):
        models.inspect_model_cls("LlamaForCausalLM", SimpleNamespace(model_impl="auto"))


def test_vllm_still_has_a_class_that_it_prepared_for_torch_compile_skip_its_hooks():
    """Once this fails, `compat.leave_transformers_classes_alone` can go."""

    class Decoder(torch.nn.Module):
        def forward(self, x):
            return x

    support_torch_compile(dynamic_arg_dims={"x": 0})(Decoder)
    decoder = Decoder()
    decoder.register_forward_hook(lambda *_: "hooked")
    assert decoder("plain") == "plain"


def test_an_moe_layer_still_calls_an_opaque_operator_on_a_platform_out_of_tree():
    """Once this fails, `compat.replace_moe_forward` can go."""
    if not current_platform.is_out_of_tree():
        pytest.skip("vLLM has found a platform of its own.")
    assert MoERunner._select_forward(SimpleNamespace(_shared_experts=None)) is torch.ops.vllm.moe_forward


def test_vllms_loader_still_takes_every_safetensors_file_in_a_folder(tmp_path):
    """Once this fails, `compat.set_weight_files` can go."""
    model, stray = tmp_path / "model.safetensors", tmp_path / "model.old.safetensors"
    model.touch()
    stray.touch()
    loader = get_model_loader(LoadConfig())

    def files():
        return sorted(loader._prepare_weights(str(tmp_path), None, None, True, None)[1])

    assert files() == [str(stray), str(model)]
    compat.set_weight_files(loader, str(tmp_path), [str(model)])
    assert files() == [str(model)]


def fake_ray(name, resource):
    """A function of `ray_utils`, for a cluster of one node that exists only here."""
    ray = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [{"NodeID": "node", "NodeManagerAddress": "127.0.0.1", "Alive": True}],
        get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: "node"),
    )
    function = unpatched.function(
        ray_utils,
        name,
        ray=ray,
        assert_ray_available=lambda: None,
        init_ray=lambda **_: None,
        placement_group_table=lambda group: {"bundles_to_node_id": {0: "node"}},
    )
    return function, SimpleNamespace(bundle_specs=[resource])


def test_vllm_still_refuses_a_bundle_of_several_chips():
    """Once this fails, `compat.own_placement_group` can go."""
    initialize, group = fake_ray("initialize_ray_cluster", {"TPU": 4})
    config = SimpleNamespace(placement_group=group, ray_runtime_env=None, world_size=1)
    with compat.ray_device_key(type(current_platform), "TPU"), pytest.raises(ValueError, match="more than 1 TPU"):
        initialize(config)


def test_vllm_still_passes_over_a_bundle_without_the_platforms_device():
    """Once this fails, `compat.ray_device_key` can go."""
    bundles, group = fake_ray("get_bundles_sorted_by_node", {"CPU": 0.01})
    assert bundles(group) == []
    with compat.ray_device_key(type(current_platform), "CPU"):
        assert bundles(group) == [(0, "node", "127.0.0.1")]


def test_vllm_still_copies_the_heads_tpu_variables_to_its_workers(monkeypatch):
    """Once this fails, `compat.withhold_variables` can go."""
    source = unpatched.source(ray_executor_v2, "RayExecutorV2", "_init_executor")
    assert "get_driver_env_vars(worker_specific_vars=WORKER_SPECIFIC_ENV_VARS)" in source
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    assert "TPU_SKIP_MDS_QUERY" in ray_env_utils.get_driver_env_vars(ray_executor_v2.WORKER_SPECIFIC_ENV_VARS)


def test_the_batch_defaults_still_know_nothing_of_the_executor():
    """Once this fails, `compat.before_batch_defaults` can go."""
    source = unpatched.source(arg_utils, "EngineArgs", "_set_default_max_num_seqs_and_batched_tokens_args")
    assert "self.get_batch_defaults(world_size)" in source


def test_vllm_still_refuses_rays_absence_itself_and_names_no_version():
    """Once this fails, `compat.say_how_to_get_ray` can go."""
    assert "assert_ray_available()" in unpatched.source(parallel_config, "ParallelConfig")
    check = unpatched.function(ray_utils, "assert_ray_available", ray=None, ray_import_err="absent")
    with pytest.raises(ValueError, match="`pip install ray`"):
        check()


def test_a_worker_still_cannot_fail_one_request():
    """Once this fails, the handling of failures in `compat.schedulers` can go."""
    assert not [name for name in ModelRunnerOutput.__dataclass_fields__ if "error" in name or "fail" in name]


def test_a_worker_still_cannot_clear_the_prefix_cache():
    """Once this fails, `compat.forget_computed` can go."""
    assert not [name for name in dir(WorkerBase) if "prefix" in name or "scheduler" in name]
    assert not [name for name in ModelRunnerOutput.__dataclass_fields__ if "reset" in name or "stale" in name]
    assert "reset" not in unpatched.source(core, "EngineCore", "collective_rpc")


def test_vllm_still_queues_a_request_before_its_adapter_is_read():
    """Once this fails, `compat.load_adapters_first` can go."""
    assert "add_lora" not in unpatched.source(llm_engine, "LLMEngine", "add_request")
    assert "add_lora" not in unpatched.source(async_llm, "AsyncLLM", "add_request")
    assert ".lora_path" not in unpatched.source(input_processor, "InputProcessor", "_validate_lora")


def test_vllm_still_adds_further_eos_tokens_to_a_list_that_it_has_cached():
    """Once this fails, `compat.honour_every_eos` can go."""
    params = serving.vllm.SamplingParams(stop_token_ids=[5])
    inspect.unwrap(type(params).update_from_generation_config)(params, {"eos_token_id": [1, 2]}, 1)
    assert (sorted(params.stop_token_ids), params._stop_token_ids_set) == ([2, 5], {5})


def test_the_engine_core_still_decodes_a_request_with_no_guard():
    """Once this fails, `compat.survive_undecodable_requests` can go."""
    method = unpatched.syntax(core, "EngineCoreProc", "process_input_sockets")
    assert not unpatched.is_guarded(method, "add_request_decoder.decode(")


def test_the_engine_core_still_queues_a_request_with_no_guard_and_sends_no_cause():
    """Once this fails, `compat.survive_rejected_requests` can go."""
    method = unpatched.syntax(core, "EngineCoreProc", "_handle_client_request")
    assert not unpatched.is_guarded(method, "self.add_request(")
    assert "RequestError" not in unpatched.source(core, "EngineCoreProc", "_handle_request_preproc_error")


def test_vllm_still_keeps_a_request_that_it_could_not_send():
    """Once this fails, `compat.forget_unsent_requests` can go."""
    add = unpatched.syntax(llm_engine, "LLMEngine", "add_request")
    assert not unpatched.is_guarded(add, "engine_core.add_request(")
    add_async = unpatched.syntax(async_llm, "AsyncLLM", "_add_request")
    assert not unpatched.is_guarded(add_async, "engine_core.add_request_async(")


def test_llm_still_gets_no_cause_of_a_failure():
    """Once this fails, `compat.pass_on_causes` can go."""
    assert "error" not in serving.vllm.CompletionOutput.__dataclass_fields__
    source = unpatched.source(output_processor, "OutputProcessor", "process_outputs")
    assert "error is not None and req_state.queue is not None" in source
