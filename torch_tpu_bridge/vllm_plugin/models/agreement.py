"""The check that vLLM's class computes what Transformers' does for a config. It runs a shrunk copy of each.

The copies keep every flag, every kind of layer, the size of a head and the RoPE settings. They share random weights,
and run eagerly in float32, so nothing is compiled.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from vllm.config import VllmConfig
from vllm.transformers_utils.config import get_hf_text_config

from ...blame import model_code
from ...errors import UnsupportedError, cause_of
from ...runtime.factory import ModelFactory
from ...tools import shrink
from ...tracing.empty import allocate
from ...weights.remote_code import transformers_name
from ...wrappers.calling import call
from ...wrappers.transformers import build_module
from .native import VllmForCausalLM, build_vllm_module, call_vllm_module, load_vllm_module

_TOKENS = shrink.LONGEST_WINDOW + 16
_MAX_PARAMETERS = 150_000_000
# The largest difference in a logit, as a share of the logits' spread. Rounding gives 1e-5, and taking GELU for its tanh
# approximation gives 5e-4.
_TOLERANCE = 1e-3
_CUTS = (
    shrink.smaller_vocabulary,
    shrink.fewer_heads,
    shrink.smaller_mlps,
    shrink.fewer_experts,
    shrink.shorter_windows,
    shrink.tighter_clamps,
)


class _NoReference(Exception):
    """There is no reference implementation to compare with.

    The generic wrapper's module cannot be built for this config, or it is the checkpoint's own and does not run.
    """


class _Probe(NamedTuple):
    """One sequence of random tokens, and the reference implementation's logits for it."""

    token_ids: torch.Tensor  # [1, tokens]
    positions: torch.Tensor  # [1, tokens]
    logits: torch.Tensor  # [tokens, vocabulary]


def check_agreement(
    model: VllmForCausalLM, config: VllmConfig, hf_config: PreTrainedConfig, factory: ModelFactory
) -> None:
    """Raise unless `model` agrees with the generic wrapper's module. The verdict is kept in the compile cache.

    `hf_config` is vLLM's, as it was before its class could change it.
    """
    if factory.runs_own_code:
        try:
            disagreement = _disagreement(model, config, hf_config, factory)
        except _NoReference:
            if standard := factory.without_own_code():
                check_agreement(model, config, hf_config, standard)
            return
    else:
        entry = model.trace_cache.entry("agreement", factory.config.to_json_string(), config.model_config.max_model_len)
        try:
            disagreement = entry.remember(partial(_disagreement, model, config, hf_config, factory))
        except _NoReference:
            return
    if disagreement:
        raise UnsupportedError(disagreement)


@torch.no_grad()
def _disagreement(
    model: VllmForCausalLM, config: VllmConfig, hf_config: PreTrainedConfig, factory: ModelFactory
) -> str | None:
    """How vLLM's class differs from the reference implementation, if it does."""
    build = partial(_build_reference, factory)
    try:
        full_size = build(factory.config)
    except UnsupportedError as error:
        raise _NoReference from error
    try:
        layers = shrink.fewer_layers(factory.config, full_size, model.module)
        cuts = shrink.cuts_that_build(factory.config, [layers, *_CUTS], build)
        reference = build(shrink.shrunken(factory.config, *cuts))
        _randomize(reference)
        probes = [_probe(reference, positions) for positions in _positions(config.model_config.max_model_len)]
        weights = _as_saved(reference, config.model_config.word_embeddings_untied_by_checkpoint)
    except UnsupportedError as error:
        if factory.runs_own_code:
            raise _NoReference from error
        return f"A shrunk copy of Transformers' class does not run, so the two cannot be compared. {cause_of(error)}"
    try:
        small = _with_hf_config(config, shrink.shrunken(hf_config, *cuts))
        module = build_vllm_module(small, small.model_config)
        load_vllm_module(module, weights.items())
        for probe in probes:
            logits = call_vllm_module(module, small, probe.token_ids, probe.positions)
            if difference := _difference(logits, probe):
                return difference
    except UnsupportedError as error:
        return f"A shrunk copy of it does not run, so it cannot be compared with Transformers'. {cause_of(error)}"
    return None


def _build_reference(factory: ModelFactory, config: PreTrainedConfig) -> PreTrainedModel:
    """The reference implementation for this type of config, with no weights.

    Of several classes for one type, it is the one that the checkpoint names, whose weights are named as vLLM expects.
    """
    source = factory.source
    return build_module(
        config,
        torch.float32,
        source.trust_remote_code,
        paged=False,
        revision=source.code_revision or source.revision,
        kind=None if factory.runs_own_code else _named_class(config),
        experts="eager",
    )


def _named_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """Transformers' class that the config names as its architecture, if that class takes this type of config."""
    name = transformers_name(config.architectures[0]) if config.architectures else None
    if not name:
        return None
    model_class = getattr(transformers, name)
    return model_class if getattr(model_class, "config_class", None) is type(config) else None


def _language_parameters(reference: PreTrainedModel) -> list[torch.nn.Parameter]:
    """All parameters but those of the vision and audio encoders, each once."""
    parts: list[torch.nn.Module | None] = [reference]
    if reference.config.get_text_config() is not reference.config:
        with model_code():
            parts = [reference.get_decoder(), reference.get_input_embeddings(), reference.get_output_embeddings()]
    parameters = (parameter for part in parts if part is not None for parameter in part.parameters())
    return list(dict.fromkeys(parameters))


def _embeddings(reference: Any) -> torch.Tensor:
    """The table of input embeddings."""
    with model_code():
        return reference.get_input_embeddings().weight


def _randomize(reference: PreTrainedModel) -> None:
    """Give it random weights under which attention is uneven, and a norm's epsilon and a router's bias both show."""
    parameters = _language_parameters(reference)
    count = sum(parameter.numel() for parameter in parameters)
    if count > _MAX_PARAMETERS:
        raise UnsupportedError(f"It still has {count:,} parameters")
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    names = {parameter: name for name, parameter in reference.named_parameters()}
    embeddings = _embeddings(reference)
    for parameter in parameters:
        allocate(parameter)
        if parameter.ndim > 1:
            scale = 0.03 if parameter is embeddings else parameter.shape[-1] ** -0.5
            parameter.copy_(noise(parameter.shape) * scale)
        else:
            mean = 0 if "bias" in names[parameter] else 1
            parameter.copy_(noise(parameter.shape) * 0.2 + mean)

    saved = reference.state_dict().keys()
    for name, buffer in reference.named_buffers():
        if name in saved and buffer.is_floating_point() and "inv_freq" not in name:
            spread = 0.1 if buffer.numel() > 1 else 0.1 * buffer.abs()
            buffer += noise(buffer.shape) * spread

    for tied, source in reference.all_tied_weights_keys.items():
        owner, _, attribute = tied.rpartition(".")
        setattr(reference.get_submodule(owner), attribute, reference.get_parameter_or_buffer(source))


def _as_saved(reference: PreTrainedModel, with_tied: bool) -> dict[str, torch.Tensor]:
    """Its weights, with the names and forms that a checkpoint has. A tied one is saved once unless `with_tied`."""
    left_out = () if with_tied else reference.all_tied_weights_keys
    weights = {name: x for name, x in reference.state_dict().items() if not x.is_meta and name not in left_out}
    with model_code():
        return revert_weight_conversion(reference, weights)


def _positions(max_model_len: int) -> list[torch.Tensor]:
    """Two sequences of positions to probe: the first ones, which cross each window, and some from the whole context."""
    near = np.arange(min(_TOKENS, max_model_len))
    far = np.unique(np.geomspace(1, max_model_len, _TOKENS).round().astype(np.int64)) - 1
    return [torch.from_numpy(positions)[None] for positions in (near, far)]


def _probe(reference: PreTrainedModel, positions: torch.Tensor) -> _Probe:
    """Run the reference implementation on random tokens at these positions."""
    vocab_size = len(_embeddings(reference))
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(vocab_size // 8, vocab_size // 2, positions.shape, generator=generator)
    # With no mask, Transformers would take a jump in the positions for the start of another sequence.
    mask = torch.ones_like(token_ids)
    output = call(reference, token_ids, position_ids=positions, attention_mask=mask, use_cache=False)
    return _Probe(token_ids, positions, output["logits"][0])


def _with_hf_config(config: VllmConfig, hf_config: PreTrainedConfig) -> VllmConfig:
    """A copy of `config` for a float32 model of `hf_config`. The server's own config is left as it is."""
    settings = copy.copy(config.model_config)
    settings.dtype = torch.float32
    settings.hf_config = hf_config
    with model_code():
        settings.hf_text_config = get_hf_text_config(hf_config)
        settings.model_arch_config = settings.get_model_arch_config()
    small = copy.copy(config)
    small.model_config = settings
    small.cache_config = copy.copy(config.cache_config)
    small.cache_config.sliding_window = config.cache_config.sliding_window and settings.get_sliding_window()
    small.compilation_config = copy.copy(config.compilation_config)
    return small


def _difference(got: torch.Tensor, probe: _Probe) -> str | None:
    """How the logits of vLLM's class differ from the probe's, if they do."""
    want = probe.logits
    if got.shape != want.shape:
        return f"It gives logits of shape {tuple(got.shape)}, and Transformers' gives {tuple(want.shape)}"
    spread = want[want.isfinite()].std()
    errors = torch.where(got == want, 0, (got - want).abs()).amax(1) / spread
    agrees = errors <= _TOLERANCE  # false for NaN
    if agrees.all():
        return None
    first = int(probe.positions[0][~agrees][0])
    return (
        f"On a shrunk copy, its logits differ from Transformers' by {errors.max():.2g} times their spread, "
        f"from position {first} on"
    )
