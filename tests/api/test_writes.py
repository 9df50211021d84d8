"""A write to a few entries of a large weight reaches a compiled module, wherever the weight's memory lies."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import torch_tpu_bridge as ttb
from torch_tpu_bridge.tracing import checksum

SHAPE = 3000, 64


def mapped(values, folder):
    save_file({"weight": values}, folder / "weights.safetensors")
    return load_file(folder / "weights.safetensors")["weight"]


def mapped_for_writing(values, folder):
    array = np.memmap(folder / "weights", np.float32, "w+", shape=SHAPE)
    array[:] = values
    return torch.from_numpy(array)


MEMORIES = {
    "own": lambda values, _: values.clone(),
    "mapped": mapped,
    "mapped for writing": mapped_for_writing,
    "shared": lambda values, _: values.clone().share_memory_(),
    "transposed part": lambda values, _: torch.cat([values.T, values.T])[SHAPE[1] :].T,
}


class NgramProposer(nn.Module):
    def forward(self, rows):
        return self.table[rows]


def lookup(memory, folder, kind=nn.Parameter):
    module = NgramProposer().eval()
    module.table = kind(MEMORIES[memory](torch.randn(SHAPE), folder))
    return module


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("memory", MEMORIES)
def test_sees_every_write(memory, kind, tmp_path):
    module, rows = lookup(memory, tmp_path, kind), torch.arange(SHAPE[0])
    views = [ttb.compile(module), ttb.compile(module)]

    def check():
        for compiled in views * 2:
            assert_close(compiled(rows), module(rows), atol=0, rtol=0)

    check()
    for row in 1234, 1234, 0, SHAPE[0] - 1:
        module.table.data[row, -1] += 1
        check()
    module.table.data[[7, 9]] = module.table.data[[9, 7]]
    check()
    module.table.data[100:102, 1] *= -1  # two sign bits, which cancel in a plain sum
    check()
    array = module.table.detach().numpy()
    for row in 55, 56:  # the second write goes through a view that is older than the last call
        array[row, 3] = 9
        check()
    del array
    module.share_memory()
    for row in 77, 78:
        module.table.data[row, 3] = 9
        check()


@pytest.mark.parametrize("memory", ["own", "mapped"])
def test_does_not_read_a_weight_that_was_not_written_to(memory, tmp_path, monkeypatch):
    module, rows, read = lookup(memory, tmp_path), torch.arange(3), []
    if memory == "mapped" and not Path("/proc/self/pagemap").exists():
        pytest.skip("Only Linux says which pages of a mapped file were written to.")
    compiled = ttb.compile(module)
    compiled(rows)
    module(rows)
    monkeypatch.setattr(
        checksum, "_digest", lambda data, digest=checksum._digest: read.append(len(data)) or digest(data)
    )
    assert_close(compiled(rows), module(rows))
    assert sum(read) == 0
