"""Modules are built with no memory for their parameters, and with all their other tensors."""

import pytest
import torch
from transformers import AutoConfig

from torch_tpu_bridge.tracing.empty import allocate, build_empty
from torch_tpu_bridge.wrappers.transformers import build_module

HUGE = 2**22, 2**22  # 64 TiB in float32, which no allocator grants
LARGE = 1024, 1024


def holding(parameter, table=None):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(parameter)
    module.register_buffer("table", table)
    return module


@pytest.mark.parametrize("make", [torch.empty, torch.zeros, torch.ones, torch.randn, lambda x: torch.randn(x) * 0.02])
def test_a_parameter_takes_no_memory_however_it_is_made(make):
    assert build_empty(lambda: holding(make(HUGE))).weight.shape == HUGE


def filled_in_place():
    table = torch.zeros(LARGE)
    table[:, ::2] = torch.arange(512.0)
    return table


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(LARGE).tril(),
        lambda: torch.ones(LARGE).sum(0) * torch.arange(1024),
        lambda: torch.tensor(torch.ones(LARGE).sum().item()),
        filled_in_place,
    ],
)
def test_a_buffer_that_needs_a_large_tensor_has_its_values(make):
    module = build_empty(lambda: holding(torch.empty(HUGE), make()))
    assert module.table.equal(make())


def test_a_buffer_may_have_the_shape_of_a_parameter():
    assert build_empty(lambda: holding(torch.empty(LARGE), torch.ones(LARGE))).table.equal(torch.ones(LARGE))


def test_a_parameter_is_allocated_in_place_with_its_attributes():
    weight = build_empty(lambda: holding(torch.empty(LARGE))).weight
    weight.loader = "kept"
    allocate(weight)
    assert (type(weight), weight.device.type, weight.shape, weight.loader) == (torch.nn.Parameter, "cpu", LARGE, "kept")


@pytest.mark.parametrize(
    ("family", "experts"), [("deepseek_v3", "n_routed_experts"), ("llama4_text", "num_local_experts")]
)
def test_experts_are_never_allocated(family, experts):
    config = AutoConfig.for_model(family, num_hidden_layers=4, **{experts: 2**16})
    assert build_module(config, torch.float32).num_parameters() > 2e12
