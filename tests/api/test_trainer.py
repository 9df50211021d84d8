"""An unmodified `transformers.Trainer` with PEFT's LoRA, against the same run in eager PyTorch."""

import copy
from collections import Counter
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime import device_copies

STEPS = 6
EVERYTHING = {
    "gradient_accumulation_steps": 2,
    "activation_checkpointing": True,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_strategy": "steps",
    "save_steps": 3,
}
TWO_DEVICES = [{"tensor_parallel": 2}, {"data_parallel": 2}]
compiled = partial(ttb.compile, gradients=True)


def with_lora(base, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, **settings))


def small_base():
    base = tiny.make_module(num_hidden_layers=1)
    base.set_attn_implementation("sdpa")
    return base


def real_base():
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOLLM, dtype=torch.float32)


def real_rows(*lengths):
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[100:400])
    ids = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM).encode(text)
    return [ids[32 * index :][:length] for index, length in enumerate(lengths)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def train(model, rows, folder, resume=None, **options):
    """The curves that the run logs, by name."""
    defaults = {"save_strategy": "no", "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, learning_rate=2e-3, logging_steps=1, use_cpu=True, **defaults | options
    )
    data = [{"input_ids": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, padded, data, data[:2])
    trainer.train(resume)
    log = trainer.state.log_history
    return {name: torch.tensor([x[name] for x in log if name in x]) for name in ("loss", "grad_norm", "eval_loss")}


def assert_follows(got, want, tolerance=1e-3):
    """The loss must fall by far more than the tolerance, or a model that learns nothing would pass."""
    assert want["loss"][:2].mean() > want["loss"][-2:].mean() * (1 + 3 * tolerance)
    assert_close(got, want, rtol=tolerance, atol=0)


def assert_frozen_weights_crossed_once(model, sent):
    assert {sent[id(x)] for x in model.parameters() if not x.requires_grad} == {1}
    assert min(sent[id(x)] for x in model.parameters() if x.requires_grad) > 1


def adapter(folder):
    return load_file(Path(folder) / f"checkpoint-{STEPS}" / "adapter_model.safetensors")


@pytest.fixture
def sent(monkeypatch):
    """How often each weight has been read to be sent to the devices, by its id."""
    counts = Counter()
    to_numpy = device_copies.to_numpy

    def counting(tensor):
        if isinstance(tensor, torch.nn.Parameter):
            counts[id(tensor)] += 1
        return to_numpy(tensor)

    monkeypatch.setattr(device_copies, "to_numpy", counting)
    return counts


@pytest.mark.parametrize("devices", [{}, *map(tiny.long, TWO_DEVICES)], ids=str)
def test_a_run_accumulates_recomputes_evaluates_saves_and_resumes(devices, sent, tmp_path):
    rows = tiny.prompts(9, 14, 11, 6)
    want = train(with_lora(small_base()), rows, tmp_path / "eager", **EVERYTHING)
    model = compiled(with_lora(small_base()), **devices)
    assert_follows(train(model, rows, tmp_path / "compiled", **EVERYTHING), want, 1e-4)
    assert len(want["eval_loss"]) == 2
    assert_frozen_weights_crossed_once(model, sent)
    assert_close(adapter(tmp_path / "compiled"), adapter(tmp_path / "eager"), rtol=1e-3, atol=1e-5)
    resumed = train(model, rows, tmp_path / "resumed", tmp_path / "compiled/checkpoint-3", **EVERYTHING)
    assert_follows(resumed, want, 1e-4)


@pytest.mark.e2e
def test_bfloat16_autocast_is_applied(sent, tmp_path):
    rows = tiny.prompts(12, 12)
    options = EVERYTHING | {"bf16": True}
    want = train(with_lora(small_base()), rows, tmp_path, **options)
    model = compiled(with_lora(small_base()))
    assert_follows(train(model, rows, tmp_path, **options), want, 1e-2)
    assert_frozen_weights_crossed_once(model, sent)
    logits = model(torch.tensor(rows)).logits
    assert torch.equal(logits, logits.bfloat16().float())


@pytest.mark.e2e
def test_dropout_follows_the_trainers_seed(tmp_path):
    model = compiled(with_lora(small_base(), lora_dropout=0.3))
    start = copy.deepcopy(model.state_dict())
    curves = []
    for seed in 0, 0, 1:
        model.load_state_dict(start)
        curves.append(train(model, tiny.prompts(12) * 2, tmp_path, seed=seed)["loss"])
    assert torch.equal(curves[0], curves[1])
    assert not torch.equal(curves[0], curves[2])


@pytest.mark.e2e
def test_a_model_generates_with_the_weights_that_it_was_trained_to(tmp_path):
    original = with_lora(small_base()).eval()
    model = compiled(original)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    inputs = {"input_ids": torch.tensor(tiny.prompts(5)), **options}
    before = model.generate(**inputs).logits
    train(model, tiny.prompts(12, 12), tmp_path)
    after = model.eval().generate(**inputs).logits
    assert_close(after, original.generate(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert (after[0] - before[0]).abs().max() > 0.01


@pytest.mark.e2e
def test_lora_may_be_added_to_a_model_that_is_compiled_already(sent, tmp_path):
    rows = tiny.prompts(12, 12)
    model = with_lora(compiled(small_base()))
    assert_follows(train(model, rows, tmp_path), train(with_lora(small_base()), rows, tmp_path), 1e-4)
    assert_frozen_weights_crossed_once(model, sent)


@pytest.mark.e2e
@pytest.mark.filterwarnings("ignore:.*training mode")
def test_without_the_option_the_error_names_it(tmp_path):
    with pytest.raises(RuntimeError, match="gradients=True"):
        train(ttb.compile(with_lora(small_base())), tiny.prompts(12, 12), tmp_path)


@cache
def eager_curves(lengths, **options):
    with TemporaryDirectory() as folder:
        return train(with_lora(real_base()), real_rows(*lengths), folder, **options)


@pytest.mark.e2e
@pytest.mark.parametrize("devices", [TWO_DEVICES[0], tiny.long({}), tiny.long(TWO_DEVICES[1])], ids=str)
def test_smollm_follows_eagers_loss_curve(devices, sent, tmp_path):
    lengths = (16,) * 4
    model = compiled(with_lora(real_base()), **devices)
    assert_follows(train(model, real_rows(*lengths), tmp_path), eager_curves(lengths))
    assert_frozen_weights_crossed_once(model, sent)


@pytest.mark.long
@pytest.mark.parametrize(("bf16", "lengths", "tolerance"), [(False, (16, 24, 9, 20), 1e-3), (True, (16,) * 4, 5e-2)])
def test_smollm_follows_it_with_every_option(bf16, lengths, tolerance, sent, tmp_path):
    options = EVERYTHING | {"bf16": bf16}
    model = compiled(with_lora(real_base()), tensor_parallel=2)
    assert_follows(train(model, real_rows(*lengths), tmp_path, **options), eager_curves(lengths, **options), tolerance)
    assert_frozen_weights_crossed_once(model, sent)
