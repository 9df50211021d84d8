"""Each of these fails once vLLM no longer needs the patch of the same subject in `compat.py`."""

import inspect

import pytest
import serving
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry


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
