"""Autograd functions that the tests of `compile` and of `to_jax` share."""

import torch


class Decay(torch.autograd.Function):
    """Its `backward` does not read the gradient that it is given."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] / 2
