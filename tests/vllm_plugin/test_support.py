import pytest
import serving  # noqa: F401  (it skips these where there is no vLLM)
from vllm.config import LoRAConfig

from torch_tpu_bridge.vllm_plugin.support import cause_of_refusal


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_loras": 0}, "max_loras: Input should be greater than or equal to 1"),
        ({"max_loras": 2, "max_cpu_loras": 1}, "max_cpu_loras (1) must be >= max_loras (2)"),
    ],
)
def test_a_config_that_vllm_refuses_gives_its_cause_and_not_its_arguments(options, cause):
    with pytest.raises(ValueError, match="input_value") as raised:
        LoRAConfig(**options)
    assert cause_of_refusal(raised.value) == cause
