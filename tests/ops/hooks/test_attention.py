"""The attention hook applies all that it is given, or refuses."""

import jax
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

from torch_tpu_bridge import UnsupportedError
from torch_tpu_bridge.compiler.jaxprs import trace
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig
from torch_tpu_bridge.ops.dispatch import traced, tracing, value_of
from torch_tpu_bridge.ops.hooks.attention import register


def scoring_for(rule=masks.causal_mask_function, edit=lambda mask: mask, **arguments):
    def function(array):
        with tracing():
            x = traced(array, torch.float32)
            mask = edit(AttentionMaskInterface()[register()](mask_function=rule))
            return value_of(AttentionInterface()[register()](None, x, x, x, mask, **arguments)[0])

    program = trace(function, jax.ShapeDtypeStruct((1, 2, 5, 16), "float32"))
    return next(node.params["attention_config"] for node in program.nodes if node.name == "attention")


def test_reads_scale_cap_and_the_narrowest_window():
    assert scoring_for() == AttentionConfig(0.25)
    rule = masks.and_masks(masks.sliding_window_overlay(9), masks.sliding_window_causal_mask_function(7))
    assert scoring_for(rule, scaling=0.1, softcap=30.0) == AttentionConfig(0.1, 7, 30.0)
    assert scoring_for(masks.chunked_causal_mask_function(4, torch.zeros(1))) == AttentionConfig(0.25, chunk=4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"position_bias": torch.zeros(2, 5, 5)}, "position_bias"),
        ({"dropout": 0.1}, "dropout"),
        ({"rule": masks.bidirectional_mask_function}, "bidirectional"),
        ({"rule": masks.sliding_window_overlay(4)}, "not causal"),
        ({"rule": masks.chunked_causal_mask_function(4, torch.ones(1))}, "chunked"),
        ({"rule": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(torch.zeros(1, 5)))}, "or_masks"),
        ({"edit": lambda mask: None}, "no causal mask"),
        ({"edit": lambda mask: torch.zeros(1, 1, 5, 5)}, "computed itself"),
        ({"edit": lambda mask: torch.zeros(5) + mask}, "computes with its attention mask"),
        ({"edit": lambda mask: mask[:, :1]}, "computes with its attention mask"),
    ],
)
def test_refuses_what_the_kernel_would_drop(arguments, cause):
    with pytest.raises(UnsupportedError, match=cause):
        scoring_for(**arguments)
