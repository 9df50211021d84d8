"""The forward of vLLM's MoE layers, in place of `torch.ops.vllm.moe_forward`, which is made of GPU kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import compat
from ...blame import model_code
from ...errors import UnsupportedError
from ...ops.dispatch import is_tracing
from ...ops.hooks.experts import Projection, mixture

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_ROUTERS = "CustomRoutingRouter", "FusedTopKBiasRouter", "FusedTopKRouter", "GroupedTopKRouter"


class _EagerProjection(Projection):
    """A `Projection` whose matmuls are PyTorch's, for a module that is run and not traced."""

    def __call__(self, x: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor | None = None) -> torch.Tensor:
        out = x.new_zeros(*experts.shape, self.weight.shape[1])
        for expert in experts.unique().tolist():
            bias = None if self.bias is None else self.bias[expert]
            routed = experts == expert
            out[routed] = functional.linear(x[routed], self.weight[expert], bias)
        return out if gates is None else (out * gates[..., None]).sum(1)


def lower_experts(model: torch.nn.Module) -> None:
    """Give each of the model's MoE layers a forward that can be traced."""
    for module in model.modules():
        if isinstance(module, MoERunner):
            compat.replace_moe_forward(module, partial(_forward, module))


def _forward(
    runner: Any, x: torch.Tensor, router_logits: torch.Tensor, shared_input: torch.Tensor | None, *_: object
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """The output of the routed experts, after that of the shared experts if the `MoERunner` has any."""
    _check_supported(runner)
    layer = runner.routed_experts
    with model_code():
        if runner.gate is not None:
            router_logits = runner.gate(x)[0]
        gates, experts = select_experts(
            x,
            router_logits.float(),
            layer.top_k,
            layer.use_grouped_topk,
            layer.renormalize,
            topk_group=layer.topk_group,
            num_expert_group=layer.num_expert_group,
            custom_routing_function=layer.custom_routing_function,
            scoring_func=layer.scoring_func,
            routed_scaling_factor=layer.routed_scaling_factor,
            e_score_correction_bias=layer.e_score_correction_bias,
        )

    projection = Projection if is_tracing() else _EagerProjection
    up = projection(layer.w13_weight, getattr(layer, "w13_bias", None))
    down = projection(layer.w2_weight, getattr(layer, "w2_bias", None))
    routed_output = mixture(x, experts, gates, up, partial(_activate, layer), down)
    if runner.shared_experts is None:
        return routed_output
    with model_code():
        return runner.shared_experts._layer(shared_input), routed_output


def _activation_name(layer: Any) -> str:
    return layer.activation.value.removesuffix("_no_mul")


def _activate(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    activation = _ACTIVATIONS[_activation_name(layer)]
    if not layer.activation.is_gated:
        return activation(hidden)
    gate, up = hidden.chunk(2, -1)
    return activation(gate) * up


def _check_supported(runner: Any) -> None:
    """Raise if the layer does something that `_forward` would leave out."""
    layer = runner.routed_experts
    activation = _activation_name(layer)
    router = type(runner.router).__name__
    ungrouped_softmax = layer.scoring_func == "softmax" and not layer.use_grouped_topk
    biased_or_scaled = layer.e_score_correction_bias is not None or layer.routed_scaling_factor != 1
    unsupported = {
        f"the activation {activation}": activation not in _ACTIVATIONS,
        "a clamped activation": layer.swiglu_limit is not None,
        "gates on their inputs": layer.apply_router_weight_on_input,
        "a fused shared expert": runner.shared_expert_gate is not None,
        f"a {router}": router not in _ROUTERS,
        # vLLM's PyTorch router leaves the bias and the scale out of ungrouped softmax routing.
        "biased or scaled softmax routing": ungrouped_softmax and biased_or_scaled,
    }
    for feature, present in unsupported.items():
        if present:
            raise UnsupportedError(f"Its experts have {feature}")
