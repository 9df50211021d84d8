"""A part of `sweeps/operators.py`: our own lowerings, and what language, vision and speech models use."""

import runpy
from pathlib import Path

import pytest
import torch

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "sweeps" / "operators.py"))
GROUPS = {
    "pointwise": "add sub mul pow div.trunc_rounding div.floor_rounding fmod remainder clamp where masked_fill sign",
    "activations": "F.gelu F.silu F.softplus F.glu F.hardswish tanh sigmoid rsqrt softmax log_softmax",
    "reductions": "sum mean prod amax any all var std cumsum cummax logsumexp argmax max.reduction_with_dim",
    "sorts": "sort topk kthvalue median searchsorted bucketize",
    "shapes": "cat stack squeeze unfold diagonal as_strided roll flip repeat tril triu arange linspace F.pad.reflect",
    "indexing": "gather scatter scatter_add scatter_reduce.mean scatter_reduce.amax index_put index_add index_select",
    "masks": "masked_scatter take index_fill index_copy nonzero_static",
    "products": "matmul addmm baddbmm einsum F.linear F.conv1d F.conv2d F.conv_transpose1d F.unfold",
    "norms": "F.layer_norm F.group_norm F.batch_norm F.rms_norm F.normalize F.cross_entropy F.mse_loss",
    "pooling": "F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d F.adaptive_max_pool2d",
    "resizing": "F.interpolate.nearest F.interpolate.bilinear _upsample_bilinear2d_aa F.pixel_shuffle",
    "linear algebra": "stft fft.irfft linalg.inv linalg.solve linalg.cholesky linalg.solve_triangular linalg.det",
}
GRADIENT_GROUPS = {
    "kinks": "abs ceil clamp amax F.relu F.hardshrink linalg.vector_norm",
    "indexing": "gather index_put masked_scatter sort F.embedding",
    "layers": "F.rms_norm F.cross_entropy F.conv1d F.max_pool2d F.interpolate.bilinear",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("group", "dtype"),
    [*((group, torch.float32) for group in GROUPS), ("pointwise", torch.int64), ("reductions", torch.bool)],
    ids=str,
)
def test_matches_eager_pytorch(group, dtype):
    names = GROUPS[group].replace("F.", "nn.functional.").split()
    found = {name: SWEEP["cases"](name, dtype, 2) for name in names}
    assert dtype != torch.float32 or all(found.values())
    assert SWEEP["judge"]([case for each in found.values() for case in each]) == ("match", "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", GRADIENT_GROUPS)
def test_gradients_match_eager_pytorch(group):
    names = GRADIENT_GROUPS[group].replace("F.", "nn.functional.").split()
    found = [SWEEP["gradient_cases"](name, torch.float32, 2) for name in names]
    assert all(found)
    assert SWEEP["judge_gradients"]([case for each in found for case in each]) == ("match", "")
