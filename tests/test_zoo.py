"""One architecture of each kind, as the sweep runs them all."""

import ast
import inspect
import json
import re
from collections import Counter
from pathlib import Path

import make_zoo
import model_gradients
import published
import pytest
import torch
import transformers
import zoo
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import torch_tpu_bridge as ttb

KINDS = {
    "deepseek_v3": "paged",  # latent attention, grouped routing, shared experts
    "gemma4_text": "paged",  # shared keys, and heads of two sizes
    "llama4_text": "paged",  # chunked attention
    "bart": "paged",  # it takes no positions
    "dbrx": "paged",  # a loop over the experts that have tokens
    "jetmoe": "paged",  # tokens sorted by expert, in attention too
    "emu3": "paged",  # the text model of a multimodal checkpoint
    "bloom": "dense",  # inline attention with ALiBi
    "gpt_neo": "dense",  # inline attention with a window
    "megatron-bert": "dense",  # an encoder as a decoder
    "jamba": "paged",  # state-space layers, attention and experts
    "lfm2": "paged",  # convolutions
    "mamba2": "paged",  # no attention at all
    "zamba": "paged",  # a scan for each head, and a layer that is used several times
    "minimax": "dense",  # inline linear attention
    "recurrent_gemma": "dense",  # state on the layers themselves
    "rwkv": "dense",  # state in a list, and weights that the first call rescales
}


@pytest.mark.filterwarnings("error:.*reruns the whole sequence")
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.e2e
def test_matches_eager_on_its_route(family, tmp_path):
    torch.manual_seed(1)
    make_zoo.build(family, tmp_path, {"rescale_every": 1, "num_hidden_layers": 2} if family == "rwkv" else {})
    assert zoo.verdict(tmp_path, devices=2)[:2] == (KINDS[family], "matches")


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("cpmant", {"num_hidden_layers": 1}, "one row of logits for each token"),
        ("xlnet", {"n_layer": 1, "attn_type": "uni"}, "placeholder token"),
        ("blt", {"patch_in_forward": False}, "32 bits"),
    ],
)
def test_a_model_that_would_run_and_be_wrong_is_refused(family, changes, cause, tmp_path):
    make_zoo.build(family, tmp_path, changes)
    _, result, reason = zoo.verdict(tmp_path, devices=1)
    assert result == "refused"
    assert cause in reason


@pytest.mark.parametrize(
    ("family", "changes", "devices"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1}, 2),
        pytest.param("mixtral", {"num_hidden_layers": 1}, 1, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {"num_hidden_layers": 2}, 1, marks=pytest.mark.long),
        pytest.param("t5", {"num_layers": 1, "num_decoder_layers": 1}, 1, marks=pytest.mark.e2e),
        pytest.param("resnet", {}, 1, marks=pytest.mark.e2e),
        pytest.param("lfm2", {}, 2, marks=pytest.mark.long),
    ],
)
def test_the_loss_and_all_gradients_match_eager(family, changes, devices):
    assert model_gradients.verdict(family, changes, tensor_parallel=devices) == ("match", "")


@pytest.mark.parametrize(("family", "reason"), make_zoo.NOT_TEXT_GENERATORS.items(), ids=make_zoo.NOT_TEXT_GENERATORS)
def test_what_the_zoo_leaves_out_generates_no_text(family, reason):
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    if reason == make_zoo.DRAFT_MODEL:
        with pytest.raises(ValueError, match="inputs_embeds and shared_kv_states"):
            inspect.unwrap(kind.forward)(None, torch.tensor([[3]]))
    else:
        config = transformers.AutoConfig.for_model(family).decoder
        config.num_hidden_layers = 1
        with torch.device("meta"):
            assert len(kind(config).lm_heads) == config.num_codebooks > 1


def test_the_code_names_model_families_in_one_table_only():
    """Docstrings may give examples. Overrides are for families, and `bench` builds a few.

    MLA compares a model's code with that of the first family to have it. vLLM names a format for gpt-oss.
    A family shares its name with Git. Two scans, and vLLM's recurrent state, are named for Mamba.
    Three features each have a table of the families that they serve: speech, MTP layers and video.
    """
    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    names = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(re.sub("ForCausalLM|LMHeadModel", "", name) for name in classes)}
    family = re.compile(rf"\b({'|'.join(map(re.escape, names))})(?![a-z])")
    package = Path(ttb.__file__).parent
    found = []
    for file in package.rglob("*.py"):
        code = re.sub(r'(?s)""".*?"""', "", ast.unparse(ast.parse(file.read_text())))
        code = re.sub(r"mamba[12]", "", code)
        found += [
            file.relative_to(package).as_posix()
            for _ in family.finditer(code)
            if file.parent.name not in ("overrides", "bench")
        ]
    allowed = {
        "ops/hooks/mla.py": 2,
        "ops/hooks/scans.py": 1,
        "vllm_plugin/audio.py": 4,
        "vllm_plugin/models/mtp_draft.py": 5,
        "vllm_plugin/state_manager.py": 5,
        "vllm_plugin/support.py": 2,
        "vllm_plugin/worker.py": 1,
        "weights/faults.py": 3,
        "weights/quantization/formats.py": 1,
        "weights/source.py": 6,
    }
    assert Counter(found) == allowed


@pytest.mark.e2e
def test_a_full_size_config_is_cut_and_matches_through_both_doors(tmp_path):
    """With YaRN, a window and a quantization that only ModelOpt's file names, in the spellings of Transformers 4."""
    pytest.importorskip("vllm")
    config = json.loads((Path(__file__).parent / "configs/qwen2-7b/config.json").read_text())
    config |= {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 1}
    config |= {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    found = published.examine(tmp_path, devices=2)
    assert (found["route"], found["load"], found["vllm"]) == ("paged", "matches", "matches")
