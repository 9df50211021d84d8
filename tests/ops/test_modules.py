"""`torch.nn`'s modules and attention, compiled, against eager PyTorch without gradients."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu_bridge as ttb

RIGHT = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)


class ModuleExecutor(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *args):
        return self.function(*self.parts, *args)


def check(module, *args, **tolerances):
    twin = copy.deepcopy(module)
    with torch.no_grad():
        torch.testing.assert_close(ttb.compile(module)(*args), twin(*args), **tolerances)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_attention_applies_all_its_arguments(dtype, tolerance):
    def attend(q, k, v, allowed, bias):
        each = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        return [
            each(scale=0.7).transpose(1, 2).view(2, 3, -1),
            each(is_causal=True),
            each(allowed),
            each(bias.masked_fill(~allowed, -torch.inf)),
            F.scaled_dot_product_attention(k[0], q[0, :1], q[1, :1, :, :2], is_causal=True),
        ]

    q, (k, v) = torch.randn(2, 3, 4, 8, dtype=dtype), torch.randn(2, 2, 2, 5, 8, dtype=dtype)
    allowed = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()
    program = ModuleExecutor(lambda q, *rest: attend(q.transpose(1, 2), *rest))
    check(program, q, k, v, allowed, torch.randn(2, 1, 3, 5, dtype=dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformers_agree_with_their_fast_paths():
    def run(model, attention, x, right, left, causal):
        encoded = [model.encoder(x, src_key_padding_mask=padding) for padding in (right, left)]
        decoded = model.decoder(x, encoded[0], causal, memory_key_padding_mask=right)
        return encoded, decoded, model.encoder(x, causal), attention(x, x, x, key_padding_mask=right)

    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    nn.init.normal_(model.encoder.norm.bias)
    program = ModuleExecutor(run, model, nn.MultiheadAttention(8, 2, batch_first=True)).eval()
    check(program, torch.randn(2, 5, 8), RIGHT, RIGHT.flip(1), CAUSAL)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.5), (2, 7, 4)),
        (lambda: nn.LSTM(4, 5, bias=False, proj_size=3), (7, 4)),
        (lambda: nn.GRU(4, 5, 2), (7, 2, 4)),
        (lambda: nn.RNN(4, 5, nonlinearity="relu", bidirectional=True), (7, 2, 4)),
        (lambda: nn.GRUCell(4, 5), (2, 4)),
        (lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular", groups=2), (2, 4, 9)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3, 2, 1, padding_mode="reflect")), (4, 7, 6)),
        (lambda: nn.ConvTranspose3d(4, 6, 2, 2, 1, 1, groups=2, dilation=2), (1, 4, 3, 2, 3)),
        (
            lambda: nn.Sequential(nn.BatchNorm2d(4), nn.PixelShuffle(2), nn.MaxPool2d(3, 2, 1, 1, False, True)),
            (2, 4, 3, 4),
        ),
    ],
)
def test_layers(make, shape):
    check(make().eval(), torch.randn(shape))


def test_norms_in_training_keep_their_running_statistics():
    norms = nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True))
    check(norms, torch.randn(3, 4, 5) + 2)
    assert norms[0].num_batches_tracked == 1


def test_a_grouped_product_with_an_empty_group():
    program = ModuleExecutor(lambda x, weights, ends: F.grouped_mm(x, weights.mT, offs=ends))
    check(program, torch.randn(7, 8), torch.randn(3, 4, 8), torch.tensor([2, 2, 7], dtype=torch.int32))
