"""A swapped attribute is as it was afterwards, however the block ends."""

import pytest
import torch
from torch_tpu_bridge.ops.swap import swapped


def test_an_inherited_attribute_is_inherited_again():
    module = torch.nn.Identity()
    with swapped(module, "forward", lambda x: x + 1):
        assert module(1) == 2
    assert "forward" not in vars(module)


def test_an_own_attribute_is_restored_after_an_error():
    module = torch.nn.Identity()
    module.forward = own = lambda x: x * 3
    with pytest.raises(ZeroDivisionError), swapped(module, "forward", lambda x: x / 0):
        module(1)
    assert module.forward is own
