"""Cutting a config down to a few layers."""

import torch
from transformers import AutoModelForCausalLM, Llama4TextConfig

from torch_tpu_bridge.tools import shrink


def test_a_list_of_every_layers_number_does_not_keep_every_layer():
    """Llama 4 lists its MoE layers. Its fourth is the first without RoPE."""
    config = Llama4TextConfig(num_hidden_layers=12)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config)
    small = shrink.shrunken(config, shrink.fewer_layers(config, module))
    assert (small.num_hidden_layers, small.moe_layers, small.no_rope_layers) == (4, [0, 1, 2, 3], [1, 1, 1, 0])
