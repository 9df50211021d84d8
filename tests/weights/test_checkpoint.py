import json
import subprocess
import sys
import warnings

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import torch_tpu_bridge as ttb
from torch_tpu_bridge.weights.checkpoint import Checkpoint
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.transformers import build_module

UP = "model.layers.1.mlp.up_proj.weight"


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, **options):
    return ttb.load(folder, tensor_parallel=2, max_num_batched_tokens=16, **options)


def test_loads_shards_from_a_path_with_spaces(tmp_path):
    module, folder = tiny.make_module(), tmp_path / "my model"
    module.save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    with warnings.catch_warnings(action="error", category=UserWarning):
        tiny.assert_matches(load(folder), module)
    (last := max(folder.glob("*.safetensors"))).unlink()
    with pytest.raises(ttb.CheckpointError, match=last.name):
        load(folder)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_neox"])
def test_renames_and_converts_as_transformers_does(family, tmp_path):
    small = {"num_experts": 12, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    original = tiny.save(tmp_path, family, **(small if family == "qwen2_moe" else {}))
    assert load_file(tmp_path / "model.safetensors").keys() != original.state_dict().keys()
    streamed = Checkpoint(Source(str(tmp_path))).stream(build_module(original.config, torch.float32))
    torch.testing.assert_close(dict(streamed), dict(original.state_dict()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The config ties")
@pytest.mark.parametrize("saved", ["only the head", "both, equal", "both, different"])
def test_ties_weights_as_transformers_does(saved, tmp_path):
    def change(tensors):
        table = tensors["model.embed_tokens.weight"]
        if saved == "only the head":
            del tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": table.flip(0) if "different" in saved else table.clone()}

    tiny.save(tmp_path, tie_word_embeddings=True)
    edit(tmp_path, change)
    model = load(tmp_path)
    assert ("lm_head.weight" in model._engine.params) == ("different" in saved)
    tiny.assert_matches(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {name: x for name, x in tensors.items() if name != UP}, f"missing: {UP}"),
        (lambda tensors: tensors | {UP: torch.zeros(48, 70)}, rf"{UP} has shape \(48, 70\), not \(70, 48\)"),
        (lambda tensors: tensors | {UP: torch.zeros(70, 48, dtype=torch.int8)}, f"{UP} is stored as int8"),
    ],
)
def test_names_a_bad_weight(change, message, tmp_path):
    tiny.save(tmp_path)
    edit(tmp_path, change)
    with pytest.raises(ttb.CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kept", "message"), [(-10, "cut off in the weight model.norm.weight"), (30, "its header"), (0, "its header")]
)
def test_names_where_a_file_is_cut_off(kept, message, tmp_path):
    tiny.save(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ttb.CheckpointError, match=f"model.safetensors.*{message}"):
        load(tmp_path)


def test_warns_of_a_weight_that_the_model_has_no_place_for(tmp_path):
    tiny.save(tmp_path, mlp_bias=True)
    edit_config(tmp_path, mlp_bias=False)
    with pytest.warns(UserWarning, match="no use for 6 saved weights.*down_proj.bias"):
        load(tmp_path)


def test_dummy_weights_need_only_a_config(tmp_path):
    tiny.make_module().config.save_pretrained(tmp_path)
    with pytest.raises(ttb.CheckpointError, match=r"holds no model\.safetensors"):
        load(tmp_path)
    (scores,) = load(tmp_path, load_format="dummy").score([1, 2, 3, 4])
    assert len(set(scores)) == 3
    assert scores == pytest.approx([-5.3] * 3, abs=0.1)  # nearly even over the vocabulary


def test_runs_a_float16_checkpoint_in_bfloat16(tmp_path):
    module, (prompt,) = tiny.make_module(), tiny.prompts(12)
    want = tiny.eager_logprobs(module, prompt)[range(11), prompt[1:]]
    module.half().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs in bfloat16"):
        model = load(tmp_path)
    assert {array.dtype.name for array in model._engine.params.values() if array.ndim > 1} == {"bfloat16"}
    assert model.score(prompt) == [pytest.approx(want.tolist(), abs=0.1)]


@pytest.mark.parametrize("form", ["one file", "shards", "before zip"])
def test_reads_pytorchs_own_format(form, tmp_path):
    module = tiny.make_module(tie_word_embeddings=True)
    module.config.save_pretrained(tmp_path)
    tensors = module.state_dict(keep_vars=True)
    tensors[UP] = tensors[UP].T.contiguous().T
    if form == "shards":
        homes = {name: f"part {at % 3}.bin" for at, name in enumerate(tensors)}
        for file in {*homes.values()}:
            torch.save({name: x for name, x in tensors.items() if homes[name] == file}, tmp_path / file)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "one file")
    tiny.assert_matches(load(tmp_path), module, [14])


def test_a_pickle_is_never_run(tmp_path):
    class Note:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    tiny.make_module().config.save_pretrained(tmp_path)
    torch.save({"note": Note()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ttb.CheckpointError, match="pickle is never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_named_before_any_is_read(tmp_path, monkeypatch):
    tiny.save(tmp_path)
    edit(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if name != UP})
    monkeypatch.delattr(Checkpoint, "stream")
    with pytest.raises(ttb.CheckpointError, match=f"missing: {UP}. Check"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_config_in_older_spellings_as_an_editor_saved_it(encoding, tmp_path):
    module = tiny.save(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["rope_parameters"], settings["dtype"]
    settings |= {"torch_dtype": "float32", "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(settings, indent=2), encoding, newline="\r\n")
    tiny.assert_matches(load(tmp_path), module, [14])


def test_rope_scaling_that_is_added_to_a_config_keeps_its_theta(tmp_path):
    tiny.save(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    edit_config(tmp_path, rope_scaling={"type": "linear", "factor": 2.0})
    with pytest.warns(UserWarning, match="rope_theta of the second is kept"):
        parameters = Source(str(tmp_path)).config().rope_parameters
    assert (parameters["rope_type"], parameters["factor"], parameters["rope_theta"]) == ("linear", 2.0, 50.0)


def test_sizes_that_a_multimodal_config_would_pass_over_are_an_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "num_hidden_layers": 3}')
    with pytest.raises(ttb.CheckpointError, match=r"num_hidden_layers=3 at its top level.*only from a text_config"):
        ttb.is_backend_compatible(tmp_path)


def test_remote_code_does_not_run_unasked(tmp_path):
    tiny.save(tmp_path)
    edit_config(tmp_path, model_type="homemade", auto_map={"AutoConfig": "code.Config"})
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ttb.InputError, match="trust_remote_code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


PEAK = """
import sys, psutil, torch
from torch_tpu_bridge.weights.checkpoint import Checkpoint
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.transformers import build_module

source, sizes = Source(sys.argv[1]), []
module = build_module(source.config(), torch.float32)
for _, tensor in Checkpoint(source).stream(module):
    tensor.sum()
    sizes.append(psutil.Process().memory_info().rss)
print(max(sizes) - sizes[0])
"""


@pytest.mark.e2e
def test_the_host_does_not_keep_what_it_has_streamed(tmp_path):
    tiny.save(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path]))
    assert growth < (tmp_path / "model.safetensors").stat().st_size / 5
