"""Small models with random weights: against eager PyTorch, on more devices, unrolled, and from a precompiled cache.

PyTorch is imported at first use, so that a process that checks only kernels starts sooner.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ...chips import CHIPS
from ...errors import InputError
from ..slices import Slice
from .records import BenchSettings, Hardware, Outcome, Status

type Load = Callable[..., Any]
type _Sequences = Sequence[Sequence[int]]

# In a log-probability. In bfloat16, each device rounds its own part of a sum.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}
SMALL_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.06,  # the default would attend almost evenly, which hides a wrong mask
}
_SMALL_MOE = SMALL_LLAMA | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
_CONFIGS = {"llama": SMALL_LLAMA, "moe": _SMALL_MOE}
# The longest prompt takes several steps, and on a TPU two pages.
_PROMPT_LENGTHS = 1, 23, 150
_NEW_TOKENS = 12
_LIMITS = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
NO_LOOP = "the model's layers were not rolled into a loop"


class Variant(NamedTuple):
    """A way to load a small model, and what it must agree with.

    With `options`, the baseline is the model on one device without them. With none, it is eager PyTorch. A `parallel`
    variant is on all the devices.
    """

    model: str
    options: Mapping[str, Any] = {}
    dtype: str = "float32"
    parallel: bool = False


VARIANTS = {
    "one device against PyTorch, Llama": Variant("llama"),
    "one device against PyTorch, MoE": Variant("moe"),
    "layer loop against unrolled, Llama": Variant("llama", {"layer_loop": False}),
    "layer loop against unrolled, MoE": Variant("moe", {"layer_loop": False}),
    "N devices against one, tensor parallel": Variant("llama", parallel=True),
    "N devices against one, tensor parallel in bfloat16": Variant("llama", dtype="bfloat16", parallel=True),
    "N devices against one, tensor parallel MoE": Variant("moe", parallel=True),
    "N devices against one, expert parallel": Variant("moe", {"expert_parallel": True}, parallel=True),
    "N devices against one, pipeline parallel": Variant("llama", {"pipeline_parallel": 2}, parallel=True),
}


def check_variant(load: Load, variant: Variant, settings: BenchSettings, hardware: Hardware) -> Outcome:
    """Compare a variant's log-probabilities with its baseline's.

    The variant generates and the baseline scores its tokens, so a near tie between two tokens fails nothing.
    """
    devices = settings.devices_on(hardware) if variant.parallel else 1
    if variant.parallel and devices == 1:
        return Outcome(Status.SKIPPED, "it needs more than one device")
    stages = variant.options.get("pipeline_parallel", 1)
    folder = _checkpoint(variant.model, settings, experts=devices if "expert_parallel" in variant.options else 0)
    shared = _LIMITS | {"dtype": variant.dtype, "compile_cache": settings.scratch / "programs"}

    with closing(load(folder, tensor_parallel=devices // stages, **shared, **variant.options)) as model:
        sequences, logprobs = _generate(model)
    if variant.options or variant.parallel:
        with closing(load(folder, tensor_parallel=1, **shared)) as baseline:
            if "layer_loop" in variant.options and not has_loop(baseline):
                return Outcome(Status.FAILED, NO_LOOP)
            expected = baseline.score(sequences)
    else:
        expected = _score_eagerly(folder, sequences)
    remark = f" on {devices // stages * stages} device(s)"
    return Outcome.of_difference(_difference(logprobs, expected), _TOLERANCES[variant.dtype], remark)


def check_precompiled(load: Load, settings: BenchSettings, hardware: Hardware) -> Outcome:
    """Run `precompile` in another process, and then load with its cache. This process must not have started JAX."""
    devices = settings.devices_on(hardware)
    folder = _checkpoint("llama", settings)
    cache = tempfile.mkdtemp(dir=settings.scratch)
    options = _LIMITS | {"dtype": "float32", "tensor_parallel": devices, "compile_cache": cache}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = "precompile"
    if hardware.is_tpu:
        name = slice_name(hardware)
        if not name:
            return Outcome(Status.SKIPPED, "precompile --tpu has no name for this slice")
        command += f" --tpu {name}"
    done = subprocess.run(
        [sys.executable, "-c", "from torch_tpu_bridge.cli import main; main()", *command.split(), folder, *flags],
        env={**settings.environment, "TQDM_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return Outcome(Status.FAILED, f"{command} exited with status {done.returncode}", done.stderr)

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    with closing(load(folder, **options)) as model:
        sequences, logprobs = _generate(model)
    if count := events.count(_COMPILE_EVENT):
        return Outcome(Status.FAILED, f"after {command}, a new process compiled {count} program(s)")
    difference = _difference(logprobs, _score_eagerly(folder, sequences))
    remark = f" from PyTorch. After {command}, a new process compiled nothing"
    return Outcome.of_difference(difference, _TOLERANCES["float32"], remark)


def slice_name(hardware: Hardware) -> str | None:
    """Cloud TPU's name for these devices. It counts cores, of which a v4 or v5p device has two."""
    for generation, chip in CHIPS.items():
        if chip.kind == hardware.kind:
            name = f"{generation}-{hardware.devices * (2 if generation in ('v4', 'v5p') else 1)}"
            try:
                Slice.named(name)
            except InputError:
                return None
            return name
    return None


def has_loop(model: Any) -> bool:
    return model.route == "paged" and "\nrepeat " in model.ir()


def _checkpoint(name: str, settings: BenchSettings, experts: int = 0) -> Path:
    """The folder of a small model, which has at least `experts` experts if it is an MoE."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = _CONFIGS[name]
    if experts > config.get("num_local_experts", 0):
        config = config | {"num_local_experts": experts}
    folder = settings.scratch / f"{name}-{config.get('num_local_experts', 0)}"
    if not folder.exists():
        torch.manual_seed(0)
        unfinished = Path(tempfile.mkdtemp(dir=settings.scratch))  # a process that is killed leaves no half of one
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def _generate(model: Any) -> tuple[list[list[int]], list[list[float]]]:
    """Each prompt with its greedy continuation, and the log-probabilities of the new tokens."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, SMALL_LLAMA["vocab_size"], length).tolist() for length in _PROMPT_LENGTHS]
    completions = model.generate(prompts, max_new_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True)
    sequences = [prompt + each.token_ids for prompt, each in zip(prompts, completions, strict=True)]
    return sequences, [each.logprobs for each in completions]


def _score_eagerly(folder: Path, sequences: _Sequences) -> list[list[float]]:
    import torch
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    scores = []
    with torch.no_grad():
        for tokens in map(torch.tensor, sequences):
            logprobs = module(tokens[None]).logits[0, :-1].log_softmax(-1)
            scores.append(logprobs.gather(1, tokens[1:, None]).ravel().tolist())
    return scores


def _difference(generated: Sequence[Sequence[float]], scored: Sequence[Sequence[float]]) -> float:
    return float(np.abs(np.array(generated) - [each[-_NEW_TOKENS:] for each in scored]).max())
