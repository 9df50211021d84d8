"""The bytes that the bounds on speed count, against sums worked out from each config."""

import math

import pytest
import tiny

from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.tools.costs import Roofline
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

ROW = 128  # a key and a value of 16 numbers each, padded to the lanes
MLA = {"kv_lora_rank": 192, "qk_rope_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2}


def roofline(folder, family, changes, devices=1, stages=1, attention="auto", **options):
    tiny.make_module(family, **changes).config.save_pretrained(folder)
    source = Source.at(folder, None, False)
    target = CompileOptions(XlaCompiler(make_mesh(devices, stages=stages)), attention)
    return Roofline.of(EngineConfig(source, "float32", 128, **options).build(source.config(), target)[0])


@pytest.mark.parametrize(
    ("family", "changes", "options", "expected"),
    [
        ("llama", {}, {}, 2 * 100 * 2 * ROW * 4),
        ("llama", {"num_hidden_layers": 4}, {"devices": 2, "stages": 2}, 4 * 100 * ROW * 4),
        ("llama", {}, {"kv_cache_dtype": "int8"}, 2 * 100 * 2 * ROW),
        ("gemma3_text", tiny.ALTERNATING, {}, (12 + 100) * 2 * ROW * 4),
        ("deepseek_v3", MLA, {"devices": 2}, 2 * 100 * 256 * 4),  # one latent row, on every device
        ("mamba", {"state_size": 8, "conv_kernel": 4}, {}, 2 * 2 * 70 * (8 + 3) * 4),  # read and written
    ],
)
def test_each_sequence_adds_what_it_reads_of_the_cache(family, changes, options, expected, tmp_path):
    found = roofline(tmp_path, family, changes, **options)
    added = found.bytes_moved(3, 3, 100) - found.bytes_moved(3, 2, 100)
    assert added == pytest.approx(expected, abs=16)


@pytest.mark.parametrize("attention", ["xla", "pallas"], ids=["apart", "fused"])
def test_a_batch_reads_the_experts_that_any_of_its_tokens_chooses(attention, tmp_path):
    found = roofline(tmp_path, "mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}, attention=attention)
    expert = 2 * 3 * 48 * 70 * 4
    more = [(found.bytes_moved(tokens, 0, 0) - found.bytes_moved(1, 0, 0)) / expert for tokens in (2, 256)]
    assert more == pytest.approx([1.5, 6])  # of a second token's two experts, 6 in 8 are new


def test_stages_share_a_long_steps_arithmetic_and_read_their_weights_for_each_microbatch(tmp_path):
    one, four = (roofline(tmp_path, "llama", {"num_hidden_layers": 8}, stages=stages) for stages in (1, 4))

    def gain(chip, tokens):
        return four.tokens_per_second(chip, tokens, 1, 0) / one.tokens_per_second(chip, tokens, 1, 0)

    assert gain(CHIPS["v6e"], 1) == 1
    assert 3 < gain(CHIPS["v6e"]._replace(bytes_per_second=math.inf), 2048) < 4
    assert gain(CHIPS["v6e"]._replace(flops=math.inf), 2048) < 1 / 3
