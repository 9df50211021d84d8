"""Every patch to a dependency, in one module for each dependency.

A patch's docstring says what it does, why, and when to drop it. Each has a test of the unpatched dependency, which
fails once the patch can go and names it in its docstring: "Once this fails, `compat.NAME` can go."

Importing this package imports no dependency and patches nothing.
"""

from .jax import compile_afresh, constant_value, has_ended, keep_constants
from .patching import replaced
from .torch import causal_mask_detection, encoder_forward, explain_backward_of_constants
from .torchax import (
    REMOVED_OPERATORS,
    REMOVED_OVERLOADS,
    finish_torchax_import,
    import_torchax,
    redirected_interop,
    without_torchax_modes,
)
from .transformers import always_read_configs_in_any_encoding, configs_in_any_encoding
from .vllm.config import (
    accept_kv_ip,
    allow_adapters,
    allow_any_head_count,
    before_engine_config,
    leave_quantization_to_us,
    leave_the_cache_unquantized,
    read_model_configs_through,
    run_replicas_independently,
    set_batch_defaults,
)
from .vllm.data_parallel import before_headless_config, choose_cache_manager, pass_rank_to_scheduler
from .vllm.models import (
    accept_any_causal_model,
    check_audio_lengths,
    inspect_models_in_process,
    leave_transformers_classes_alone,
    pass_over_model_classes,
    replace_moe_forward,
    set_weight_files,
)
from .vllm.ray import before_batch_defaults, own_placement_group, ray_device_key, say_how_to_get_ray, withhold_variables
from .vllm.requests import (
    forget_unsent_requests,
    honour_every_eos,
    load_adapters_first,
    pass_on_causes,
    survive_rejected_requests,
    survive_undecodable_requests,
)
from .vllm.scheduler import forget_computed, let_connectors_settle, schedulers

__all__ = [
    "REMOVED_OPERATORS",
    "REMOVED_OVERLOADS",
    "accept_any_causal_model",
    "accept_kv_ip",
    "allow_adapters",
    "allow_any_head_count",
    "always_read_configs_in_any_encoding",
    "before_batch_defaults",
    "before_engine_config",
    "before_headless_config",
    "causal_mask_detection",
    "check_audio_lengths",
    "choose_cache_manager",
    "compile_afresh",
    "configs_in_any_encoding",
    "constant_value",
    "encoder_forward",
    "explain_backward_of_constants",
    "finish_torchax_import",
    "forget_computed",
    "forget_unsent_requests",
    "has_ended",
    "honour_every_eos",
    "import_torchax",
    "inspect_models_in_process",
    "keep_constants",
    "leave_quantization_to_us",
    "leave_the_cache_unquantized",
    "leave_transformers_classes_alone",
    "let_connectors_settle",
    "load_adapters_first",
    "own_placement_group",
    "pass_on_causes",
    "pass_over_model_classes",
    "pass_rank_to_scheduler",
    "ray_device_key",
    "read_model_configs_through",
    "redirected_interop",
    "replace_moe_forward",
    "replaced",
    "run_replicas_independently",
    "say_how_to_get_ray",
    "schedulers",
    "set_batch_defaults",
    "set_weight_files",
    "survive_rejected_requests",
    "survive_undecodable_requests",
    "withhold_variables",
    "without_torchax_modes",
]
