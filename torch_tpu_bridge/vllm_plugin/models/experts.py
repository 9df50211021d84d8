"""Takes the place of `torch.ops.vllm.moe_forward`, whose routing and products are GPU kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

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
    """The same matmuls in PyTorch, for a module that is run and not traced."""

    def __call__(self, x: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor | None = None) -> torch.Tensor:
        out = x.new_zeros(*experts.shape, self.weight.shape[1])
        for expert in experts.unique().tolist():
            bias = None if self.bias is None else self.bias[expert]
            out[experts == expert] = functional.linear(x[experts == expert], self.weight[expert], bias)
        return out if gates is None else (out * gates[..., None]).sum(1)


def lower_experts(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MoERunner):
            module._forward_entry = partial(_forward, module)


def _forward(runner: Any, x: torch.Tensor, router_logits: torch.Tensor, shared_input: Any, *_: Any) -> Any:
    layer = runner.routed_experts
    name = layer.activation.value.removesuffix("_no_mul")
    biased_softmax = layer.e_score_correction_bias is not None and layer.scoring_func == "softmax"
    unsupported = {
        f"the activation {name}": name not in _ACTIVATIONS,
        "a clamped activation": layer.swiglu_limit is not None,
        "gates on their inputs": layer.apply_router_weight_on_input,
        "a fused shared expert": runner.shared_expert_gate is not None,
        f"a {type(runner.router).__name__}": type(runner.router).__name__ not in _ROUTERS,
        # vLLM's PyTorch router leaves these two out of ungrouped softmax routing.
        "biased or scaled softmax routing": not layer.use_grouped_topk
        and (biased_softmax or (layer.scoring_func == "softmax" and layer.routed_scaling_factor != 1)),
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise UnsupportedError(f"Its experts have {found[0]}")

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

    def activation(inner: torch.Tensor) -> torch.Tensor:
        if not layer.activation.is_gated:
            return _ACTIVATIONS[name](inner)
        gate, up = inner.chunk(2, -1)
        return _ACTIVATIONS[name](gate) * up

    kind = Projection if is_tracing() else _EagerProjection
    up, down = (kind(getattr(layer, f"{w}_weight"), getattr(layer, f"{w}_bias", None)) for w in ("w13", "w2"))
    out = mixture(x, experts, gates, up, activation, down)
    with model_code():
        return out if runner.shared_experts is None else (runner.shared_experts._layer(shared_input), out)
