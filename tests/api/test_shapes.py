"""Calls of `ttb.compile` that differ in shapes or Python numbers, against eager PyTorch at the same shapes."""

import math
import warnings

import numpy as np
import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.runtime import program_sharing
from torch_tpu_bridge.runtime.device_copies import DeviceCopies

SHAPES = [(2, 9), (3, 14), (5, 37), (2, 8), (4, 21), (8, 11), (3, 3), (7, 128)]


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, *args, **kwargs):
        return self.function(*args, *self.parts, **kwargs)


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiles(module, calls, *, tolerance=1e-4, **options):
    """Hold each call to eager PyTorch, and count what JAX compiled."""
    compiled = ttb.compile(module, compile_cache=False, **options)
    with tiny.counted() as events:
        for args in calls:
            assert_close(compiled(*args), module(*args), equal_nan=True, atol=tolerance, rtol=tolerance)
    return events["backend_compile"]


@pytest.fixture
def _junk_in_the_padding(monkeypatch):
    original = DeviceCopies.argument

    def argument(self, tensor, leaf, *rest):
        padded = torch.full(leaf.shape, torch.nan if tensor.is_floating_point() else -7).to(tensor.dtype)
        padded[tuple(map(slice, tensor.shape))] = tensor
        return original(self, padded, leaf, *rest)

    monkeypatch.setattr(DeviceCopies, "argument", argument)


def sequences(shapes=SHAPES, width=4):
    return [(torch.randn(*shape, width),) for shape in shapes]


def with_specials(x):
    """In each row, the first feature is infinite or NaN for all but one token."""
    special = torch.tensor([torch.nan, -torch.inf, torch.inf])[torch.arange(len(x)) % 3, None]
    return torch.cat([x[:, :1, 0], special.expand(-1, x.shape[1] - 1)], 1)


PADDED = {
    "reductions": lambda x: (
        x.mean(1),
        x.var(),
        x.amax((0, 1)),
        x.argmin(1),
        x.argmax(),
        (x < 9).all(),
        x.tanh().prod(1),
    ),
    "softmax": lambda x: (x.softmax(1), x.logsumexp(0), F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "orders": lambda x: (x.flip(0, 1), x.cumsum(1), *x.cummax(0), *x.sort(1, descending=True), *x.median(1)),
    "NaN and infinity": lambda x: [
        (y.sort().values, y.argmax(1), y.amin(1), y.topk(3).values, y.topk(3, largest=False).values)
        for y in [with_specials(x)]
    ],
    "slices": lambda x: (x[:, -1], x[-1, 1:], x[:, ::2], x[:, x.shape[1] // 2 :], x[:, -8:], x.roll(2, 1)),
    "joins": lambda x: (
        torch.cat([x, x[:, :1], -x], 1),
        torch.cat([x, x]),
        x.repeat(2, 2, 1),
        x[:1].repeat(len(x), 1, 1),
    ),
    "pads": lambda x: (
        F.pad(x, (0, 0, 2, 3), value=7),
        F.pad(x, (0, 0, x.shape[1] % 5, 0)),
        F.pad(x.mT, (2, 2), "reflect"),
    ),
    "reshapes": lambda x: (x.flatten(), x.mT.flatten(1), x.transpose(0, 1).reshape(-1, 2), x.reshape(x.shape[1], -1)),
    "flattened rows": lambda x: (x.flatten(0, 1) @ torch.ones(4, 3)).tanh().view(*x.shape[:2], 3).sum(1),
    "a sum over flattened rows": lambda x: (x.flatten(0, 1) * x.flatten(0, 1).mean(0)).view(x.shape),
    "convolutions": lambda x: (
        F.conv1d(x.mT, torch.ones(2, 4, 3), stride=2, padding=2),
        F.conv_transpose1d(x.mT, torch.ones(4, 2, 3), stride=2),
        F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True),
        F.avg_pool1d(x.mT, 2, ceil_mode=True),
    ),
    "norms": lambda x: (
        F.batch_norm(x.mT, None, None, training=True),
        F.group_norm(x.mT, 2),
        F.layer_norm(x, x.shape[1:]),
    ),
    "spectra": lambda x: torch.stft(x.flatten(1), 8, 3, window=torch.ones(8), return_complex=True).abs().mean(2),
    "indices": lambda x: (
        x.gather(1, x.argsort(1)),
        x[torch.arange(len(x)), x[..., 0].argmax(1)],
        torch.zeros(2).index_add(0, (x > 0).long().flatten(), x.flatten()),
        x.scatter(1, x.argmin(1, keepdim=True), 5.0),
    ),
    "writes": lambda x: [(y[:, 1:].mul_(2), y[:, -1].zero_(), y) for y in [x.clone()]],
    "numbers from sizes": lambda x: (
        x / math.sqrt(x.shape[1]) + len(x) % 3 + (2 if x.shape[1] == 21 else 1),
        torch.tensor([float(each) ** 2 for each in range(x.shape[1])]),
        torch.linspace(0, 1, x.shape[1]),
        x.shape[1],
    ),
}


@pytest.mark.usefixtures("_junk_in_the_padding")
@pytest.mark.parametrize("name", PADDED)
def test_padding_never_reaches_a_result(name):
    assert compiles(Function(PADDED[name]), sequences()) <= 5


def test_a_branch_between_two_traced_lengths_is_taken():
    def function(x):
        length = x.shape[1]
        return x.cumsum(1) if length == 13 else x.flip(1) * (3 if 15 < length < 18 else length % 2)

    assert compiles(Function(function), sequences([(2, length) for length in (10, 20, *range(11, 20))])) <= 4


def test_an_axis_of_one_broadcasts():
    calls = [
        (torch.randn(2, long), torch.randn(2, short))
        for long, short in [(5, 5), (7, 7), (6, 1), (1, 1), (9, 1), (8, 8)]
    ]
    compiles(Function(lambda x, y: ((x * y).sum(1), y.squeeze())), calls)


def test_sizes_that_were_equal_may_part():
    calls = [(torch.randn(rows, columns),) for rows, columns in [(3, 3), (5, 5), (4, 6), (6, 4)]]
    assert compiles(Function(lambda x: (x.sum(0), x.mean(1))), calls) <= 3


def test_an_index_in_the_padding_is_out_of_range():
    compiled = ttb.compile(Function(lambda x, index: x[index]))
    for length in 5, 7, 6:
        got = compiled(torch.ones(length), torch.tensor([-1, 6]))
    assert_close(got, torch.tensor([1, torch.nan]), equal_nan=True)


def test_buffers_and_written_arguments_have_their_own_shapes():
    def function(x, norm):
        norm.seen = x.mul_(2).sum(1)
        return norm(x)

    eager, module = (Function(function, nn.BatchNorm1d(4)) for _ in range(2))
    for each in eager, module:
        each.parts[0].register_buffer("seen", None)
    compiled = ttb.compile(module)
    for (x,) in sequences(SHAPES[:3]):
        ours, theirs = x.mT.clone(), x.mT.clone()
        assert_close([compiled(ours), ours, module.state_dict()], [eager(theirs), theirs, eager.state_dict()])
        module.parts[0].seen = eager.parts[0].seen = None


@pytest.mark.usefixtures("_junk_in_the_padding")
def test_a_recurrent_layer_stops_at_the_last_token():
    module = nn.LSTM(4, 3, bidirectional=True, batch_first=True)
    assert compiles(module, sequences([(2, length) for length in (5, 9, 7, 30)])) == 2


def test_python_numbers_share_a_program():
    def function(x, step, scale):
        return (x.sin() if step > 500 else x.cos()) * math.exp(-step / 1000) + scale + x[step % 4]

    x = torch.randn(4)
    calls = [(x, step, scale) for step, scale in zip(range(999, 0, -37), np.linspace(2, 3, 27).tolist(), strict=True)]
    assert compiles(Function(function), [*calls, (x, 3, math.nan), (x, 2, math.inf)]) == 4


def test_a_number_in_an_attribute_shares_a_program():
    module, x = nn.LeakyReLU(), torch.randn(9)
    compiled = ttb.compile(module, compile_cache=False)
    with tiny.counted() as events:
        for module.negative_slope in 0.1, 0.2, 0.3, 0.4:
            assert_close(compiled(x), module(x))
    assert events["backend_compile"] == 2


@pytest.fixture
def padded_shapes(monkeypatch):
    """That of each argument that is sent to the devices."""
    shapes = []
    original = DeviceCopies.argument

    def argument(self, tensor, leaf, *rest):
        shapes.append(leaf.shape)
        return original(self, tensor, leaf, *rest)

    monkeypatch.setattr(DeviceCopies, "argument", argument)
    return shapes


def test_only_axes_that_vary_are_padded(padded_shapes):
    assert compiles(nn.Linear(4, 2), sequences([(6, 9), (6, 9), (6, 11), (6, 9), (2, 50)])) == 2
    assert padded_shapes == [(6, 9, 4), (6, 9, 4), (6, 128, 4), (6, 9, 4), (6, 128, 4)]


def test_padding_that_has_cost_as_much_as_a_compile_is_dropped(padded_shapes, monkeypatch):
    monkeypatch.setattr(program_sharing, "_WORTH_A_COMPILE", 2000)
    monkeypatch.setattr(program_sharing, "_OFTEN", 2)
    compiles(nn.Tanh(), sequences([(2, 9), *[(2, 20)] * 30]))
    assert [*dict.fromkeys(length for _, length, _ in padded_shapes)] == [9, 128, 32, 20]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: sum(x.unbind(1)), r"What it computes changes with them \(.* in Function.forward"),
        (lambda x: F.conv1d(x.mT, x.mT), r"Its conv_general_dilated cannot be padded \(Function.forward"),
    ],
)
def test_what_cannot_be_padded_is_compiled_for_each_shape_with_one_warning(function, reason):
    with pytest.warns(UserWarning, match=f"compiled anew for each .* {reason}") as warned:
        assert compiles(Function(function), sequences([(2, length) for length in range(3, 10)])) == 7
    assert [each.filename for each in warned] == [__file__]


def test_a_cache_in_a_users_own_model_may_meet_a_branch_at_any_length():
    def function(x, cache):
        keys, _ = cache.update(x, x, 0)
        return keys.sum(2) * (2 if keys.shape[2] == 7 else 1)

    module, caches = Function(function), [transformers.DynamicCache(), transformers.DynamicCache()]
    compiled = ttb.compile(module)
    for x in torch.randn(9, 1, 2, 1, 4):
        assert_close(compiled(x, caches[0]), module(x, caches[1]))


def masked(batch, length, side):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(3, tiny.VOCAB, (batch, length)), "attention_mask": mask.long().flip(side)}


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=tiny.VOCAB, **sizes)).eval()


MODELS = {
    "llama": lambda: tiny.make_module("llama", num_hidden_layers=1),
    "gpt2": lambda: tiny.make_module("gpt2", num_hidden_layers=1, max_position_embeddings=40),
    "t5": encoder_decoder,
}


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.e2e) for name in ("gpt2", "t5"))])
def test_a_transformers_model_gives_its_logits_and_loss_under_any_mask(name):
    module = MODELS[name]()
    compiled = ttb.compile(module, compile_cache=False)
    with tiny.counted() as events, warnings.catch_warnings(action="error", category=UserWarning):
        for index, shape in enumerate(SHAPES[:5]):
            inputs = masked(*shape, side=[1] * (index % 2))
            inputs["labels"] = inputs["input_ids"][:, : 3 + index if name == "t5" else None].clone()
            got, want = compiled(**inputs), module(**inputs)
            assert_close([got.logits, got.loss], [want.logits, want.loss], atol=1e-4, rtol=1e-4)
    assert events["backend_compile"] == 2


@pytest.mark.e2e
def test_a_unet_takes_python_timesteps():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(block_out_channels=(8, 8), norm_num_groups=2, **blocks).eval()
    module = Function(lambda x, step, unet: unet(x, step).sample, unet)
    calls = [(torch.randn(2, 3, 8, 8), step) for step in (999, 750, 500, 1, 0)]
    assert compiles(module, calls) == 2
    calls = [(torch.randn(batch, 3, side, 2 * side), 10 * side) for batch, side in [(2, 8), (3, 12), (5, 6)]]
    assert compiles(module, calls) == 2


@pytest.mark.e2e
def test_generate_shares_its_programs_between_prompts():
    module = encoder_decoder()
    compiled = ttb.compile(module, compile_cache=False)
    for length in 5, 9, 14:
        inputs = masked(2, length, side=[]) | {"max_new_tokens": 6, "min_new_tokens": 6}
        with tiny.counted() as events:
            assert_close(compiled.generate(**inputs), module.generate(**inputs))
    assert not events["backend_compile"]


@pytest.mark.e2e
@pytest.mark.parametrize("batch_size", [1, 9])
def test_lm_eval_compiles_at_most_four_programs(batch_size):
    benchmark = pytest.importorskip("shared_programs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.GPT2)
    module = tiny.make_module("llama", num_hidden_layers=1, hidden_size=8, vocab_size=len(tokenizer))
    compiled = ttb.compile(module, compile_cache=False)
    got, count, _ = benchmark.measured(benchmark.scoring(compiled, tokenizer, batch_size))
    np.testing.assert_allclose(got, benchmark.scoring(module, tokenizer, batch_size)(), atol=1e-3)
    assert 0 < count <= 4


@pytest.mark.e2e
def test_sentence_transformers_compiles_at_most_four_programs():
    benchmark = pytest.importorskip("shared_programs")
    encoder = benchmark.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    del encoder[0].auto_model.encoder.layer[1:]
    got, count, _ = benchmark.measured(benchmark.encoding(ttb.compile(encoder, compile_cache=False)))
    np.testing.assert_allclose(got, benchmark.encoding(encoder)(), atol=1e-5)
    assert 0 < count <= 4


@pytest.mark.usefixtures("_junk_in_the_padding")
@pytest.mark.parametrize(("replicas", "tensor_parallel"), [(3, 1), (2, 2)])
def test_replicas_give_eagers_results_across_the_batch(replicas, tensor_parallel):
    def function(x, scale, linear, norm):
        y = norm(linear(x * scale).mT)
        rows = y.mean(2)
        return y, rows @ rows.T, rows.softmax(0), rows.flip(0).cumsum(0), rows.sort(0).values, rows[-1], y.sum()

    module = Function(function, nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False))
    calls = [(x, torch.randn(4)) for (x,) in sequences([(5, 7), (6, 7), (1, 7), (4, 9)])]
    compiles(module, calls, data_parallel=replicas, tensor_parallel=tensor_parallel)


def test_replicas_take_a_batch_that_cannot_be_padded():
    compiles(Function(lambda x: torch.fft.rfft(x, dim=0)), sequences([(5, 7), (4, 7)]), data_parallel=2)


@pytest.mark.parametrize("batch", [8, 7])
def test_each_replica_does_its_share_of_the_work(batch, monkeypatch):
    executables = []
    original = XlaCompiler.compile
    monkeypatch.setattr(XlaCompiler, "compile", lambda *args: executables.append(original(*args)) or executables[-1])
    module = Function(lambda x, linear: linear(x.flatten(0, 1)).view(x.shape), nn.Linear(64, 64))
    compiles(module, sequences([(batch, 5)], width=64), data_parallel=4)
    (executable,) = executables
    assert executable.cost_analysis()["flops"] == pytest.approx(2 * (2 * 5) * 64 * 64, rel=0.05)
    assert "all-gather" not in executable.as_text()


@pytest.mark.e2e
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_replicas_generate(options):
    module = encoder_decoder()
    inputs = masked(3, 7, side=[]) | {"max_new_tokens": 8, "min_new_tokens": 8} | options
    assert_close(ttb.compile(module, data_parallel=2).generate(**inputs), module.generate(**inputs))
