"""Sampling for Transformers' `generate` on the paged engine: on the devices, or on the host."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from transformers import generation

from ..errors import BridgeError
from ..runtime.penalties import Penalties
from ..runtime.sampler import pack_sampling_params
from .lockstep import LockstepEngine

# The logits processors that the sampler can stand for, in the order in which it applies them.
_ON_DEVICES = [
    generation.RepetitionPenaltyLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
]
_PLAIN_SETTINGS = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}


class TokensSoFar(NamedTuple):
    """The tokens so far, with their padding, and the sequences whose next token is still wanted."""

    input_ids: torch.Tensor
    wanted: list[int]


# It is sent the progress after each token, and yields the next token of every sequence.
type TokenSource = Generator[torch.Tensor, TokensSoFar]


def next_tokens(
    engine: LockstepEngine, progress: TokensSoFar, processors: Any, do_sample: bool, max_length: int
) -> TokenSource:
    """The tokens that Transformers would choose, with the same draws from PyTorch's generator."""
    kinds = [type(each) for each in processors]
    settings = {name: value for each in processors for name, value in getattr(each, "__dict__", {}).items()}
    is_plain = all(getattr(each, name, x) == x for each in processors for name, x in _PLAIN_SETTINGS.items())
    if kinds != [kind for kind in _ON_DEVICES if kind in kinds] or not is_plain or settings.get("top_p") == 0:
        return _on_host(engine, progress, processors, do_sample)
    temperature = settings.get("temperature", 1.0) * do_sample
    filters = {name: settings[name] for name in ("top_k", "top_p", "min_p") if name in settings}
    penalties = Penalties(repetition=settings.get("penalty", 1.0))
    engine.set_sampling(pack_sampling_params(temperature, **filters), penalties, progress.input_ids.tolist())
    return _on_devices(engine, progress, processors, do_sample, max_length)


def _on_host(engine: LockstepEngine, progress: TokensSoFar, processors: Any, do_sample: bool) -> TokenSource:
    """Sample on the host, where each step's logits go through Transformers' own processors."""
    batch = len(progress.input_ids)
    while True:
        output = engine.advance(range(batch), progress.input_ids[:, -1].tolist())
        scores = processors(progress.input_ids, torch.tensor(np.asarray(output.logits)[:batch]))
        progress = yield torch.multinomial(scores.softmax(-1), 1)[:, 0] if do_sample else scores.argmax(-1)


def _on_devices(
    engine: LockstepEngine, progress: TokensSoFar, processors: Any, do_sample: bool, max_length: int
) -> TokenSource:
    """Sample on the devices, a step ahead of the host. A step too many has its random numbers put back."""
    batch, length = progress.input_ids.shape

    def start(sequences: list[int], length: int, token_ids: list[int] | None = None) -> tuple[list[int], jax.Array]:
        output = engine.advance(sequences, token_ids)
        noise = _noise(output.logits.shape, batch, sequences) if do_sample else None
        return sequences, engine.choose(output, sequences, _early_ends(processors, length, output.logits), noise)

    ahead = start(progress.wanted, length, progress.input_ids[:, -1].tolist())
    while True:
        sequences, chosen = ahead
        length += 1
        generator_state = torch.get_rng_state()
        if length < max_length:
            ahead = start(progress.wanted, length)
        tokens = torch.zeros(batch, dtype=torch.int64)
        tokens[sequences] = torch.tensor(np.asarray(chosen)[: len(sequences)], dtype=torch.int64)
        if (tokens[progress.wanted] < 0).any():
            raise BridgeError("The model computed NaN or infinity. Check its weights, or run it in float32.")
        try:
            progress = yield tokens
        except GeneratorExit:
            if do_sample and length < max_length:
                torch.set_rng_state(generator_state)
            raise


def _noise(shape: tuple[int, ...], batch: int, sequences: list[int]) -> np.ndarray:
    """The exponential variates that `torch.multinomial` would draw for the batch, with those of `sequences` first."""
    noise = torch.empty(shape, dtype=torch.float32)
    drawn = noise[:batch].exponential_()
    if len(sequences) < batch:
        noise[: len(sequences)] = drawn[sequences]
    return noise.numpy()


def _early_ends(processors: Sequence[Any], length: int, logits: jax.Array) -> dict[int, float]:
    """Bans of the end-of-sequence tokens that may not follow `length` tokens."""
    banned = []
    for each in processors:
        least = getattr(each, "min_length", 0)
        if isinstance(each, generation.MinNewTokensLengthLogitsProcessor):
            least = each.prompt_length_to_skip + each.min_new_tokens
        if length < least:
            banned += each.eos_token_id.flatten().tolist()
    return {token: -math.inf for token in banned if 0 <= token < logits.shape[1]}
