"""Runs a model through its route and through eager PyTorch, and finds where they part."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..errors import UnsupportedError
from ..loading.checkpoint import Checkpoint
from ..loading.source import Source, context_length
from ..quantization.formats import format_of
from ..quantization.scheme import Quantization
from ..runtime.batch import Chunk, Limits
from ..runtime.cache import make_cache
from ..runtime.routes import make_step
from ..wrappers.base import CausalModel
from ..wrappers.transformers import build_module
from .compatibility import Compatibility, try_routes
from .shrink import layers_of, shrunken

TOLERANCE = 2e-3
_LARGE = 10**9  # parameters. The check holds two copies of them in float32.
_EAGER: Any = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
_TOKENS, _DECODED, _PROBED = 40, 6, 16


@dataclass(frozen=True)
class Findings:
    """`difference` is the largest of any log-probability. `shrunk` is the number of parameters before and after."""

    compatibility: Compatibility
    shrunk: tuple[int, int] | None = None
    difference: float | None = None
    first_diverging: str | None = None

    def __bool__(self) -> bool:
        return self.difference is not None and self.difference <= TOLERANCE


def check(source: Source, shrink: bool | None, max_model_len: int | None, devices: int) -> Findings:
    """If `shrink` is None, it is done to large models. The route is that of the config as it stands."""
    config = source.config()
    build = partial(
        build_module, dtype=torch.float32, trust_remote_code=source.trust_remote_code, revision=source.revision
    )
    compatibility, model = try_routes(lambda paged: build(config, paged=paged), config, max_model_len, devices)
    if model is None:
        return Findings(compatibility)
    count, checkpoint, shrunk, quantization = model.module.num_parameters(), None, None, None
    if count > _LARGE if shrink is None else shrink:
        config = shrunken(config, partial(build, paged=False))
        eager = _with_random_weights(type(model.module), config)
        shrunk = count, eager.num_parameters()
    elif form := format_of(config):  # Transformers would need the format's own library, and often a GPU
        checkpoint = Checkpoint(source, config)
        quantization = checkpoint.quantization(Quantization.of(None, None, form))
        eager = _dequantized(type(model.module), config, checkpoint)
    else:
        checkpoint = Checkpoint(source, config)
        with source.reading("the weights"):
            eager = AutoModelForCausalLM.from_pretrained(source.name, weights_only=True, **_EAGER, **source.options)
    saved = {} if checkpoint else {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    length = min(_TOKENS, context_length(config, max_model_len))
    vocab_size = eager.get_input_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(3, vocab_size // 2, length).tolist()

    def outputs(edit: Callable[[Any], Any]) -> tuple[torch.Tensor, torch.Tensor]:
        def edited(paged: bool) -> Any:
            module = edit(build(config, paged=paged))
            return checkpoint.untie(module) if checkpoint else module

        traced, ours = try_routes(edited, config, max_model_len, devices, quantization)
        if ours is None:
            raise UnsupportedError(traced.reasons[0])
        got = _through_route(ours, checkpoint.stream(ours.module) if checkpoint else saved.items(), tokens)
        with torch.no_grad():
            return got, edit(eager.eval())(torch.tensor([tokens]), use_cache=False, return_dict=True).logits[0]

    got, want = outputs(lambda module: module)
    difference = _distance(got.log_softmax(-1), want.log_softmax(-1)).max().item()
    if difference <= TOLERANCE:
        return Findings(compatibility, shrunk, difference)
    got, want = (each.view(length, -1, _PROBED) for each in outputs(_reporting_layers))
    apart = _distance(got, want).amax((0, 2)) > 1e-4 * want.abs().amax((0, 2))
    names = (name for name, differs in zip(layers_of(eager), apart, strict=False) if differs)
    return Findings(compatibility, shrunk, difference, next(names, "the head"))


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


def _through_route(model: CausalModel, weights: Any, tokens: list[int]) -> torch.Tensor:
    """Every token's logits, from a prefill and then from single tokens."""
    limits = Limits(_TOKENS, 1, 64, 16)
    params, step, pages = model.load_weights(weights), make_step(model, limits), range(limits.pages_for(_TOKENS))
    cache, rows = make_cache(model, len(pages), limits.page_size), []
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
        output["logits"] = mixed[None] @ torch.eye(mixed.shape[1])  # a route takes the last product for the head

    for layer in layers_of(module).values():
        layer.register_forward_hook(note)
    module.register_forward_pre_hook(lambda *_: seen.clear())
    module.register_forward_hook(report)
    return module
