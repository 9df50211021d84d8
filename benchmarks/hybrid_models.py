"""Hybrid models on this machine's CPU: a cold start beside a Llama's, and a long prompt beside Transformers.

    python benchmarks/hybrid_models.py [--width N] [--only start|prompt]

The models have random float32 weights, and heads of an eighth of their width, or of 16 if that is more.
"""

import argparse
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from generate import generating, median_seconds
from transformers import AutoConfig, AutoModelForCausalLM

import torch_tpu_bridge as ttb

PROMPT = 1100
KINDS = {
    "qwen3_next": "gated delta rule",
    "kimi_linear": "Kimi's delta rule",
    "nemotron_h": "Mamba-2",
    "jamba": "Mamba-1",
    "lfm2": "short convolution",
}


def make(family: str, width: int, layers: int, **changes: Any) -> Any:
    """Three layers in four are recurrent, if the family has such layers."""
    head = max(width // 8, 16)
    heads = width // head
    sizes = {"vocab_size": 4096, "hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 2048}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": width // 2}

    def pattern(recurrent: str, attention: str = "full_attention") -> list[str]:
        return [recurrent, recurrent, recurrent, attention] * (layers // 4)

    own: dict[str, dict[str, Any]] = {
        "llama": {},
        "qwen3_next": experts
        | {"num_experts": 8, "shared_expert_intermediate_size": width // 2, "head_dim": head}
        | {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
        | {"linear_key_head_dim": head, "linear_value_head_dim": head},
        "kimi_linear": experts
        | {"num_local_experts": 8, "layer_types": pattern("linear_attention"), "num_key_value_heads": heads}
        | {"linear_num_heads": heads, "linear_head_dim": head, "kv_lora_rank": head, "v_head_dim": head}
        | {"qk_nope_head_dim": head, "qk_rope_head_dim": head // 2},
        "nemotron_h": {"layers_block_type": pattern("mamba", "attention"), "head_dim": head, "n_groups": 2}
        | {"mamba_num_heads": 2 * heads, "mamba_head_dim": head, "ssm_state_size": head},
        "jamba": {"attn_layer_period": 4, "attn_layer_offset": 3, "num_experts": 4},
        "lfm2": {"layer_types": pattern("conv")},
    }
    depth = {} if family == "nemotron_h" else {"num_hidden_layers": layers}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | depth | own[family] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def first_answer(folder: Path) -> float:
    """The seconds from `load` to eight tokens, with no compile cache."""
    load = ttb.load  # its imports are the same for every model
    start = time.perf_counter()
    load(folder, compile_cache=False).generate([list(range(100, 132))], max_new_tokens=8, temperature=0)
    return time.perf_counter() - start


def compare_starts(width: int, root: Path) -> None:
    seconds = {}
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for family in "llama", "qwen3_next":
            make(family, width, 32).save_pretrained(root / family)
            seconds[family] = pool.apply(first_answer, (root / family,))
    ours, llama = seconds["qwen3_next"], seconds["llama"]
    print(f"First answer with 32 layers: Qwen3-Next {ours:.1f} s, and Llama {llama:.1f} s: {ours / llama:.2f}x.")


@torch.no_grad()
def compare_prompts(width: int, root: Path) -> None:
    for family, kind in KINDS.items():
        eager = make(family, width, 4)
        eager.save_pretrained(root / kind)
        contenders = [generating(model, 1, PROMPT, 1) for model in (ttb.load(root / kind), eager)]
        ours, theirs = (1000 * seconds for seconds in median_seconds(contenders))
        title = f"{family} ({kind}), {PROMPT:,} tokens"
        print(f"{title}: {ours:.0f} ms, and Transformers {theirs:.0f} ms: {theirs / ours:.2f}x as fast.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--only", choices=["start", "prompt"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "prompt":
            compare_starts(args.width, Path(folder))
        if args.only != "start":
            compare_prompts(args.width, Path(folder))


if __name__ == "__main__":
    main()
