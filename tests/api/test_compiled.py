"""`ttb.compile` against the same module run eagerly."""

import copy
import functools
import inspect
from collections import namedtuple
from dataclasses import dataclass

import jax
import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import torch_tpu_bridge as ttb

Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: object


@dataclass(slots=True)
class Slotted:
    content: object


class Program(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def compilations(caplog, call):
    caplog.clear()
    with jax.log_compiles():
        result = call()
    return result, sum("Compiling jit(_run)" in record.message for record in caplog.records)


def test_takes_and_returns_nested_objects_and_tells_python_values_apart():
    def function(self, pair, *, box, scale=1):
        return {"sum": [pair.left + box.content["x"]], "rest": Box(Pair(pair.right * scale, None)), "name": "kept"}

    compiled, x, y = ttb.compile(Program(function)), torch.randn(3), torch.arange(3)
    for scale in 2, 2.0, True:
        got = compiled(Pair(x, y), box=Box({"x": x}), scale=scale)
        assert_close([got["sum"], got["rest"].content.left], [[x + x], y * scale])
        assert (got["name"], type(got["rest"].content), got["rest"].content.right) == ("kept", Pair, None)


def test_keeps_64_bits():
    x, y = torch.tensor([2**40 + 1]), torch.tensor([1 + 1e-12], dtype=torch.float64)
    assert_close(ttb.compile(Program(lambda _, x, y: (x * 3, y - 1)))(x, y), (x * 3, y - 1), atol=0, rtol=0)


def test_writes_to_arguments_and_buffers_reach_the_caller():
    def function(self, x, log):
        self.total += x.mul_(2).sum()
        log.append(self.total + 0)
        return x

    module, x, log = Program(function, total=nn.Buffer(torch.zeros(()))), torch.ones(3), []
    compiled = ttb.compile(module)
    assert compiled(x, log) is compiled(x, log) is x
    assert_close([x, module.total, *log], [torch.full((3,), 4.0), *torch.tensor([18.0, 6.0, 18.0])])


def test_follows_the_module_and_leaves_it_as_it_was(caplog):
    module = nn.Sequential(nn.Embedding(10, 8), nn.LeakyReLU(), nn.Linear(8, 10))
    module[2].weight, ids = module[0].weight, torch.tensor([1, 7])
    compiled, before = ttb.compile(module, tensor_parallel=2), dict(vars(module[0]))
    assert inspect.signature(compiled.forward) == inspect.signature(module.forward)
    assert_close(compiled(ids), module(ids))
    assert vars(module[0]) == before
    assert module(ids).requires_grad
    with torch.no_grad():
        module[0].weight.mul_(3)
    got, count = compilations(caplog, lambda: compiled(ids))
    assert_close(got, module(ids))
    assert count == 0
    module[1].negative_slope = 0.5
    assert_close([compiled(ids), copy.deepcopy(compiled)(ids)], [module(ids)] * 2)


def train_step(module, **options):
    module(torch.randn(5, 4)).square().mean().backward()
    torch.optim.AdamW(module.parameters(), lr=0.1, **options).step()


def made_for_inference():
    with torch.inference_mode():
        return nn.Linear(4, 4)


def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    return module


def scaled_by(read, held):
    return lambda: Program(lambda self, x: x * read(self.held), held=copy.deepcopy(held))


CHANGES = {
    "batch norm's statistics": (lambda: nn.BatchNorm1d(4), lambda m: m.train()(torch.randn(5, 4))),
    "a fused optimizer": (lambda: nn.Linear(4, 4), lambda m: train_step(m, fused=True)),
    "data": (lambda: nn.Linear(4, 4), lambda m: m.weight.data.mul_(2)),
    "inference tensors": (made_for_inference, torch.inference_mode()(lambda m: m.weight.mul_(2))),
    "a tie undone": (tied, lambda m: setattr(m[1], "weight", nn.Parameter(torch.randn(4, 4)))),
    "a dict": (scaled_by(lambda held: held["k"], {"k": 2}), lambda m: m.held.update(k=3)),
    "a dataclass": (scaled_by(lambda held: held.content, Box(2)), lambda m: setattr(m.held, "content", 3)),
    "a tensor in a tuple": (scaled_by(lambda held: held[0], (torch.ones(4),)), lambda m: m.held[0].mul_(2)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_sees_changes_that_pytorch_does_not_count(case):
    make, change = CHANGES[case]
    module, x = make().eval(), torch.randn(3, 4)
    compiled = ttb.compile(module)
    before = compiled(x)
    change(module)
    with torch.no_grad():
        assert_close(compiled.eval()(x), module(x))
        assert not torch.allclose(before, module(x))


def test_takes_modules_and_dataclasses_with_slots_as_arguments():
    compiled = ttb.compile(Program(lambda _, layer, box: Slotted(layer(box.content))))
    layer, box = nn.Linear(2, 2), Slotted(None)
    for _ in range(2):
        box.content = torch.randn(2)
        nn.init.normal_(layer.weight)
        assert_close(compiled(layer, box).content, layer(box.content))


def test_its_parts_and_slices_are_modules_like_any_other():
    module, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)), torch.randn(3, 4)
    compiled = ttb.compile(module)
    assert_close(compiled[:-1](x), module[:-1](x))
    assert_close(ttb.compile(nn.Sequential(compiled, nn.Tanh()))(x), module(x).tanh())
    setattr(compiled, "0", getattr(compiled, "0"))
    assert type(module[0]) is nn.Linear


def test_a_mask_that_the_model_cached_serves_later_traces_and_eager_calls():
    mask = functools.cache(lambda size: torch.ones(size, size).tril() * torch.tensor([[2.0] * size]))
    module, x = Program(lambda _, x: x @ mask(x.shape[1])), torch.randn(3, 4)
    compiled, want = ttb.compile(module), x @ torch.ones(4, 4).tril() * 2
    assert_close([compiled(x), compiled(x[:2]), module(x)], [want, want[:2], want])


def remembers_its_input(self, x):
    earlier, self.last = getattr(self, "last", 0), x
    return x - earlier


def remembers_it_in_an_object(self, x):
    earlier, self.box.content = self.box.content, x
    return x - earlier


def counts_its_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def warms_up(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * 2 if self.calls > 100 else x


@pytest.mark.parametrize("function", [remembers_its_input, remembers_it_in_an_object, counts_its_calls, warms_up])
def test_refuses_state_that_it_would_lose(function):
    with pytest.raises(ttb.UnsupportedError, match=r"Each call changes Program\.(last|box|calls)"):
        ttb.compile(Program(function, box=(box := Box(0))))(torch.ones(2))
    assert box == Box(0)


def test_refuses_a_write_that_would_not_reach_a_view_of_the_buffer():
    whole = torch.zeros(4)
    module = Program(lambda self, x: self.whole.add_(x)[:2] + self.part, whole=nn.Buffer(whole), part=whole[:2])
    with pytest.raises(ttb.UnsupportedError, match="shares its memory"):
        ttb.compile(module)(torch.ones(4))


def test_a_refusal_that_the_model_catches_is_still_raised():
    def function(self, x):
        try:
            return x / float(x.max())
        except Exception:
            return x

    with pytest.raises(ttb.UnsupportedError, match="depends on the value"):
        ttb.compile(Program(function))(torch.ones(2))


def test_a_cast_to_float8_saturates():
    module, x = Program(lambda _, x: x.to(torch.float8_e4m3fn).float()), torch.tensor([1.1, 500, -1e9, torch.nan])
    assert_close(ttb.compile(module)(x), module(x), equal_nan=True)


def test_a_branch_on_data_is_an_error_that_points_to_its_line():
    def function(self, x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ttb.UnsupportedError, match=f"test_compiled.py:{function.__code__.co_firstlineno + 1}"):
        ttb.compile(Program(function))(torch.ones(2))


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"num_beams": 2}), ("mistral", {}), ("gpt2", {"use_cache": False})]
)
def test_generate_does_not_compile_for_each_token(family, options, caplog):
    """Asking for the cache keeps it on the general path. Mistral's window fills up on the way."""
    module, ids = tiny.make_module(family), torch.tensor(tiny.prompts(5))
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": 40, "min_new_tokens": 40}
    options["return_dict_in_generate"] = True
    compiled = ttb.compile(module)
    got, count = compilations(caplog, lambda: compiled.generate(ids, **options))
    assert_close(got.sequences, module.generate(ids, **options).sequences)
    assert 0 < count <= (8 if family == "mistral" else 3)
    assert compilations(caplog, lambda: compiled.generate(ids, **options))[1] == 0


@pytest.mark.e2e
def test_real_t5_searches_beams_on_two_devices(caplog):
    module = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer, compiled = (
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        ttb.compile(module, tensor_parallel=2),
    )
    texts = ["translate English to German: The house is wonderful, and so is the garden.", "summarize: It rained."]
    options = {**tokenizer(texts, padding=True, return_tensors="pt"), "num_beams": 3, "max_new_tokens": 20}
    got, count = compilations(caplog, lambda: compiled.generate(**options))
    assert_close(got, module.generate(**options))
    assert count == 4  # the encoder, and the decoder's first, second and later steps


@pytest.mark.e2e
def test_real_minilm_works_in_a_pipeline():
    plain = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    ours = transformers.pipeline(
        "feature-extraction", ttb.compile(plain.model), tokenizer=plain.tokenizer, device="cpu"
    )
    assert_close(*(each("A sentence.", return_tensors=True) for each in (ours, plain)), atol=1e-4, rtol=1e-4)


def _picture():
    from PIL import Image

    return Image.radial_gradient("L").convert("RGB")


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("task", "name", "given"),
    [
        ("fill-mask", "google-bert/bert-base-uncased", lambda: "Paris is the [MASK] of France."),
        ("image-classification", "google/vit-base-patch16-224", _picture),
        ("automatic-speech-recognition", "openai/whisper-tiny", lambda: torch.arange(32000).mul(0.2).sin().numpy()),
        ("text-generation", tiny.GPT2, lambda: "The capital of France is"),
    ],
)
def test_real_models_work_in_pipelines(task, name, given):
    plain = transformers.pipeline(task, name, device="cpu")
    parts = {part: getattr(plain, part) for part in ("tokenizer", "image_processor", "feature_extractor")}
    ours = transformers.pipeline(task, ttb.compile(plain.model, tensor_parallel=2), device="cpu", **parts)
    options = {"do_sample": False, "max_new_tokens": 20} if task == "text-generation" else {}
    got, want = (jax.tree.leaves(each(given(), **options)) for each in (ours, plain))
    assert got == pytest.approx(want, abs=1e-4)
