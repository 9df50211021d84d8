"""A mixture of experts (MoE) as two grouped matmuls, and our implementation of Transformers' `ExpertsInterface`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from ...compiler.primitives import grouped_matmul
from ..dispatch import traced, value_of

_NAME = "torch_tpu_bridge"


class Projection(NamedTuple):
    """A linear layer for each expert. `weight` is `[experts, out, in]`, or `[experts, in, out]` if `transposed`."""

    weight: Tensor
    bias: Tensor | None = None
    transposed: bool = False

    def __call__(self, x: Tensor, experts: Tensor, gates: Tensor | None = None) -> Tensor:
        """Project `x[t, i]` by expert `experts[t, i]`. With `gates`, return each token's weighted sum."""
        array = grouped_matmul(
            value_of(x.to(self.weight.dtype)),
            value_of(self.weight),
            value_of(experts),
            None if gates is None else value_of(gates),
            self.transposed,
        )
        out = traced(array, self.weight.dtype)
        if self.bias is None:
            return out
        # Not an embedding lookup, which would be split by rows and cost an all-reduce.
        bias: Tensor = traced(value_of(self.bias).take(value_of(experts), 0, mode="clip"), self.bias.dtype)
        if gates is not None:
            bias = (bias * gates[..., None]).sum(1)
        return out + bias


def mixture(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    up: Projection,
    activation: Callable[[Tensor], Tensor],
    down: Projection,
    finish: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The routed experts of an MoE layer, for `x` of `[tokens, hidden]`.

    `finish` is applied to each expert's result before the gates are.
    """
    inner = up(x[:, None].expand(-1, experts.shape[1], -1), experts)
    inner = activation(inner.flatten(0, 1)).unflatten(0, experts.shape)
    if finish is None:  # summing within the matmul leaves less to add across devices
        return down(inner, experts, gates).to(x.dtype)
    return (finish(down(inner, experts)) * gates[..., None]).sum(1).to(x.dtype)


def register() -> str:
    """Register our experts with Transformers, and return their `experts_implementation`."""
    ExpertsInterface.register(_NAME, _forward)
    return _NAME


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The `ExpertsInterface` function, for a module that holds its experts' weights stacked."""

    def projection(name: str) -> Projection:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return Projection(getattr(module, name), bias, module.is_transposed)

    up = projection("gate_up_proj" if module.has_gate else "up_proj")
    activation = module._apply_gate if module.has_gate else module.act_fn
    down = projection("down_proj")
    finish = module.post_expert_norm if module.has_post_expert_norm else None
    return mixture(hidden_states, top_k_index, top_k_weights, up, activation, down, finish)
