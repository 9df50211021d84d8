"""`ttb.compile` and the compile cache."""

import copy

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import torch_tpu_bridge as ttb

X = torch.linspace(0, 1, 1024)
TABLES = {}


class Scaled(torch.nn.Module):
    def forward(self, x):
        return x * torch.from_numpy(TABLES["scale"]).float()


def compilations(module, cache):
    with tiny.counted() as events:
        assert_close(ttb.compile(module, compile_cache=cache)(X), module(X))
    return events["backend_compile"]


def test_a_second_module_of_the_same_form_is_not_compiled(tmp_path):
    first, second = (torch.nn.Linear(1024, 3).eval() for _ in range(2))
    assert [compilations(first, tmp_path), compilations(second, tmp_path), compilations(second, False)] == [1, 0, 1]


@pytest.mark.parametrize("size", [1, 1024])  # JAX writes a small constant into the program, and passes a large one
def test_a_program_with_another_constant_is_not_mistaken_for_it(size, tmp_path):
    for value in 2.0, 3.0:
        TABLES["scale"] = np.append(np.ones(size - 1), value)
        assert compilations(Scaled(), tmp_path) == 1
    assert compilations(Scaled(), tmp_path) == 0


def test_a_copy_keeps_its_programs_in_the_same_folder(tmp_path):
    module = torch.nn.Linear(1024, 5).eval()
    copy.deepcopy(ttb.compile(module, compile_cache=tmp_path))(X)
    assert compilations(module, tmp_path) == 0
