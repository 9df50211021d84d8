"""Each of these fails once vLLM no longer needs the patch of the same subject in `compat.py`."""

import ast
import inspect
from types import SimpleNamespace

import pytest
import serving
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import get_config
from vllm.utils import torch_utils
from vllm.v1.engine import async_llm, core, llm_engine, output_processor
from vllm.v1.outputs import ModelRunnerOutput


def test_vllm_still_checks_the_heads_before_the_platform_is_asked():
    source = inspect.getsource(serving.vllm.config.VllmConfig.__post_init__)
    hooks = "apply_config_platform_defaults", "check_and_update_config"
    assert source.index("verify_with_parallel_config") < min(map(source.index, hooks))


def test_a_platform_still_cannot_give_its_batch_defaults():
    assert "def get_batch_defaults" in inspect.getsource(EngineArgs)
    assert not [name for name in dir(serving.vllm.platforms.Platform) if "batch" in name and "default" in name]


def test_vllm_still_checks_a_quantization_against_its_own_methods():
    with pytest.raises(ValueError, match="Invalid quantization method"):
        get_quantization_config("int4")


def test_vllm_still_inspects_every_model_in_a_new_interpreter():
    source = inspect.getsource(registry._LazyRegisteredModel.inspect_model_cls)
    assert "_run_in_subprocess" in source
    assert "platform" not in source


def unpatched(module, owner, method):
    """A method's source, from vLLM's file."""
    (found,) = (node for node in ast.parse(inspect.getsource(module)).body if getattr(node, "name", "") == owner)
    return next(node for node in found.body if getattr(node, "name", "") == method)


def is_guarded(function, call):
    """Whether `call` stands within a `try` of `function`."""
    assert call in ast.unparse(function)
    blocks = (node.body for node in ast.walk(function) if isinstance(node, ast.Try))
    return any(call in ast.unparse(statement) for block in blocks for statement in block)


def test_a_worker_still_cannot_fail_one_request():
    assert not [name for name in ModelRunnerOutput.__dataclass_fields__ if "error" in name or "fail" in name]


def test_vllm_still_adds_further_eos_tokens_to_a_list_that_it_has_cached():
    params = serving.vllm.SamplingParams(stop_token_ids=[5])
    inspect.unwrap(type(params).update_from_generation_config)(params, {"eos_token_id": [1, 2]}, 1)
    assert (sorted(params.stop_token_ids), params._stop_token_ids_set) == ([2, 5], {5})


def test_the_engine_core_still_decodes_a_request_with_no_guard():
    assert not is_guarded(unpatched(core, "EngineCoreProc", "process_input_sockets"), "add_request_decoder.decode(")


def test_the_engine_core_still_queues_a_request_with_no_guard_and_sends_no_cause():
    assert not is_guarded(unpatched(core, "EngineCoreProc", "_handle_client_request"), "self.add_request(")
    assert "RequestError" not in ast.unparse(unpatched(core, "EngineCoreProc", "_handle_request_preproc_error"))


def test_vllm_still_keeps_a_request_that_it_could_not_send():
    assert not is_guarded(unpatched(llm_engine, "LLMEngine", "add_request"), "engine_core.add_request(")
    assert not is_guarded(unpatched(async_llm, "AsyncLLM", "_add_request"), "engine_core.add_request_async(")


def test_llm_still_gets_no_cause_of_a_failure():
    assert "error" not in serving.vllm.CompletionOutput.__dataclass_fields__
    function = unpatched(output_processor, "OutputProcessor", "process_outputs")
    assert "error is not None and req_state.queue is not None" in ast.unparse(function)


def test_vllm_still_quantizes_the_cache_of_a_modelopt_checkpoint_unasked():
    config = SimpleNamespace(quantization_config={"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"})
    assert torch_utils.resolve_kv_cache_dtype_string("auto", SimpleNamespace(hf_config=config)).startswith("fp8")


def test_vllm_still_prefers_mistrals_layout_and_asks_no_platform():
    source = inspect.getsource(get_config)
    assert source.index("is_mistral_model_repo") < source.index("HF_CONFIG_NAME")
    assert "platform" not in source
