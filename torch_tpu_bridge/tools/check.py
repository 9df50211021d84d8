"""Runs a model as `load` and `vllm serve` would, and through eager PyTorch, and finds where they part."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from ..compile_cache.jit import XlaCompiler
from ..errors import CheckpointError, UnsupportedError
from ..ops.hooks.head import as_head_input
from ..parallel.mesh import make_mesh
from ..runtime.batch import BatchLimits, Chunk
from ..runtime.cache import make_cache
from ..runtime.config import EngineConfig
from ..runtime.factory import VllmClass
from ..runtime.routes import make_step
from ..weights.checkpoint import Checkpoint
from ..weights.quantization.formats import format_of
from ..weights.remote_code import has_own_code
from ..weights.source import Source, context_length
from ..weights.store import Params
from ..wrappers.base import CausalModel
from ..wrappers.options import CompileOptions
from ..wrappers.transformers import build_module
from . import shrink
from .compatibility import Compatibility, accepted, refused
from .serving import vllm_class_if_installed
from .shrink import layers_of

TOLERANCE = 2e-3
_LARGE = 10**9  # parameters. The check holds two copies of them in float32.
_EAGER: Any = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
_TOKENS = 40
_DECODED = 6  # of those, the last ones, which are run one at a time
_PROBED = 16  # random mixtures of each layer's output


@dataclass(frozen=True)
class CheckResult:
    """What `check` found. A difference is the largest in any log-probability.

    `loaded_as` is the class that `load` runs, and `served_as` the one that `vllm serve` runs, if vLLM is installed.
    `served_difference` is given where they differ. `shrunk` is the number of parameters before and after.
    """

    compatibility: Compatibility
    loaded_as: str | None = None
    served_as: str | None = None
    shrunk: tuple[int, int] | None = None
    difference: float | None = None
    served_difference: float | None = None
    first_diverging: str | None = None

    def __bool__(self) -> bool:
        return self.difference is not None and max(self.difference, self.served_difference or 0) <= TOLERANCE


class _Subject(NamedTuple):
    """A checkpoint to run, and the eager model that it stands for."""

    engine_config: EngineConfig
    config: PreTrainedConfig
    eager: Any


def check(source: Source, shrink: bool | None, max_model_len: int | None, devices: int) -> CheckResult:
    """Compare the model's log-probabilities with eager PyTorch's.

    If `shrink` is None, only large models are shrunk. The classes and the route are those of the config as it is.
    """
    engine_config = EngineConfig(source, torch.float32, max_model_len, max_num_seqs=1)
    options = CompileOptions(XlaCompiler(make_mesh(devices)))
    try:
        config = source.config()
        loaded = engine_config.build(config, options)[0]
    except UnsupportedError as error:
        return CheckResult(refused(error))
    with vllm_class_if_installed(max_model_len) as vllm_class, tempfile.TemporaryDirectory() as scratch:
        served = engine_config.choose(config, options, vllm_class=vllm_class)[0] if vllm_class else None
        findings = CheckResult(accepted(loaded), loaded.implementation, served and str(served))
        module = loaded.module if loaded.impl != "flax_nnx" else build_module(config, torch.float32, paged=False)
        if type(module).__module__.startswith("transformers.") and has_own_code(config):
            config = source.transformers_config() or config  # the checkpoint's own code has failed
        if module.num_parameters() > _LARGE if shrink is None else shrink:
            subject = _shrunk_copy(engine_config, config, module, scratch)
            findings = replace(findings, shrunk=(module.num_parameters(), subject.eager.num_parameters()))
        else:
            subject = _Subject(engine_config, config, _eager_model(source, config, type(module)))
        if served and served.model.implementation != loaded.implementation:
            findings = replace(findings, served_difference=_difference(subject, options, vllm_class))
        difference = _difference(subject, options)
        traceable = difference > TOLERANCE and loaded.impl != "flax_nnx"
        first_diverging = _first_diverging(subject, options) if traceable else None
    return replace(findings, difference=difference, first_diverging=first_diverging)


def _shrunk_copy(engine_config: EngineConfig, config: PreTrainedConfig, module: Any, folder: str) -> _Subject:
    """A shrunk copy of the model, with random weights that are saved to `folder` unquantized."""
    source = engine_config.source
    build = partial(
        build_module,
        dtype=torch.float32,
        trust_remote_code=source.trust_remote_code,
        paged=False,
        revision=source.revision,
    )
    cuts = shrink.fewer_layers(config, module), shrink.smaller_vocabulary, shrink.smaller_mlps, shrink.fewer_experts
    config = shrink.shrunken(config, *shrink.cuts_that_build(config, cuts, build), shrink.unquantized)
    eager = _with_random_weights(type(module), config)
    eager.generation_config = type(eager.generation_config)()
    eager.save_pretrained(folder)
    config.architectures = config.architectures or eager.config.architectures
    config.save_pretrained(folder)
    return _Subject(replace(engine_config, source=replace(source, name=folder)), config, eager)


def _eager_model(source: Source, config: PreTrainedConfig, kind: Any) -> Any:
    checkpoint = Checkpoint(source, config)
    if format_of(config):  # Transformers would need the format's own library, and often a GPU
        return _dequantized(kind, config, checkpoint)
    own = copy.deepcopy(config if kind.config_class is type(config) else config.get_text_config())
    with source.reading("the weights"):
        return kind.from_pretrained(source.name, config=own, weights_only=True, **_EAGER, **source.hub_kwargs)


def _difference(subject: _Subject, options: CompileOptions, vllm_class: VllmClass | None = None) -> float:
    got, want = _outputs(subject, options, lambda module: module, vllm_class)
    return _distance(got.log_softmax(-1), want.log_softmax(-1)).max().item()


def _first_diverging(subject: _Subject, options: CompileOptions) -> str:
    got, want = (each.view(len(each), -1, _PROBED) for each in _outputs(subject, options, _reporting_layers))
    apart = _distance(got, want).amax((0, 2)) > 1e-4 * want.abs().amax((0, 2))
    return next((name for name, differs in zip(layers_of(subject.eager), apart, strict=False) if differs), "the head")


def _outputs(
    subject: _Subject, options: CompileOptions, edit: Callable[[Any], Any], vllm_class: VllmClass | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Our logits and eager PyTorch's for some random tokens, after `edit` has changed each module."""
    engine_config, config, eager = subject
    length = min(_TOKENS, context_length(config, engine_config.max_model_len))
    vocab_size = eager.get_input_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(3, vocab_size // 2, length).tolist()
    checkpoint = Checkpoint(engine_config.source, config)

    model = replace(engine_config, max_model_len=length).choose(config, options, checkpoint, edit, vllm_class)[0].model
    if hasattr(model, "load_checkpoint"):
        try:
            params = model.load_checkpoint()
        except (CheckpointError, UnsupportedError):  # `vllm serve` then turns to the generic wrapper too
            return _outputs(subject, options, edit)
    else:
        params = model.load_weights(checkpoint.stream(model.module))
    got = _through_route(model, params, tokens)
    with torch.no_grad():
        return got, edit(eager.eval())(torch.tensor([tokens]), use_cache=False, return_dict=True).logits[0]


def _distance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return torch.where(got == want, 0, (got - want).abs().nan_to_num(torch.inf, torch.inf))


def _with_random_weights(kind: Any, config: PreTrainedConfig) -> Any:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = kind._from_config(
            config.get_text_config() if kind.config_class is not type(config) else config, **_EAGER
        )
        for parameter in module.parameters():  # a new model attends almost evenly, which would hide a wrong mask
            if parameter.is_floating_point():
                parameter += torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.05)
    return module


def _dequantized(kind: Any, config: PreTrainedConfig, checkpoint: Checkpoint) -> Any:
    module = _with_random_weights(kind, config)
    for name, weight in checkpoint.stream(module):
        module.state_dict()[name].copy_(weight.to(torch.float32))
    return module


def _through_route(model: CausalModel, params: Params, tokens: list[int]) -> torch.Tensor:
    """Every token's logits, from a prefill and then from single tokens."""
    limits = BatchLimits(_TOKENS, 1, 64, 16)
    step = make_step(model, limits)
    pages = range(limits.pages_for(_TOKENS))
    cache = make_cache(model, len(pages), limits.page_size)
    rows = []
    starts = [0, *range(max(len(tokens) - _DECODED, 1), len(tokens))]
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        batch = limits.pack([Chunk(tokens[start:end], start, pages, len(tokens))], at_least=64)
        output, cache = step.run(params, cache, batch)
        rows.append(np.array(step.logits(params, output.hidden))[: end - start])
    return torch.from_numpy(np.concatenate(rows))


def _reporting_layers(module: Any) -> Any:
    """Make a model give, in place of logits, a few random mixtures of each layer's output."""
    seen: list[torch.Tensor] = []

    def note(layer: Any, args: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        mixtures = np.random.default_rng(0).normal(size=(hidden.shape[-1], _PROBED)).astype(np.float32)
        seen.append(hidden @ torch.from_numpy(mixtures))

    def report(root: Any, args: Any, output: Any) -> None:
        tokens = output["logits"].shape[1]
        mixed = torch.cat([each.reshape(-1, tokens, _PROBED).sum(0) for each in seen], 1)
        output["logits"] = as_head_input(mixed[None])

    for layer in layers_of(module).values():
        layer.register_forward_hook(note)
    module.register_forward_pre_hook(lambda *_: seen.clear())
    module.register_forward_hook(report)
    return module
