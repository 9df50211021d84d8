"""`to_jax` keeps to the module as it was, and says what a pure function cannot do."""

import numpy as np
import pytest
import tiny
import torch
from transformers import DynamicCache

import torch_tpu_bridge as ttb

IDS = np.array([[3, 1, 4]])


def test_a_later_change_to_the_config_does_not_reach_it_and_a_lost_write_warns(recwarn):
    module = tiny.make_module("granite", num_hidden_layers=1)
    expected = module(torch.tensor(IDS)).logits.detach()
    params, apply = ttb.to_jax(module)
    module.config.logits_scaling = 5.0
    np.testing.assert_allclose(apply(params, IDS).logits, expected, atol=1e-4)
    assert not [each for each in recwarn if "apply is pure" in str(each.message)]
    with pytest.warns(UserWarning, match="apply is pure"):
        apply(params, IDS, past_key_values=DynamicCache())


def test_integers_that_would_be_cut_are_refused():
    params, apply = ttb.to_jax(torch.nn.Identity())
    with pytest.raises(ttb.UnsupportedError, match="32 bits"):
        apply(params, np.array([2**40]))
