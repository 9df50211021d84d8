"""The options of one generation: checked, and completed from the checkpoint's generation config."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch
from transformers import GenerationConfig

from ..errors import InputError
from ..parallel.hosts import from_each

_SEED_STRIDE = 0x9E3779B97F4A7C15  # 2 ** 64 over the golden ratio
_MOST_SAMPLES = 2**16


@dataclass(frozen=True)
class GenerationOptions:
    """The sampling parameters and stopping conditions of one prompt."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    n: int = 1
    top_logprobs: int = 0
    json_schema: Any = None

    def samples(self) -> list["GenerationOptions"]:
        """The options of each of its `n` completions. The first has the seed itself, and the rest seeds far from it."""
        return [replace(self, n=1, seed=int(self.seed) + index * _SEED_STRIDE) for index in range(self.n)]


def whole_number(value: object) -> bool:
    """Whether it is an integer of Python's or NumPy's, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(cast(float, value)) < 1e30


def _texts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(text, str) and text for text in value)


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | str) or hasattr(value, "model_json_schema")


# For each option: the test of a value, and what the error says that it must be.
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_new_tokens": (lambda x: whole_number(x) and x >= 1, "a whole number of at least 1"),
    "temperature": (lambda x: _number(x) and x >= 0, "a number of at least 0"),
    "top_k": (lambda x: whole_number(x) and x >= -1, "a whole number, with 0 or -1 for no limit"),
    "top_p": (lambda x: _number(x) and 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: _number(x) and 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: _number(x) and 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6"),
    "seed": (lambda x: whole_number(x) and -(2**63) <= x < 2**64, "a whole number of at most 64 bits"),
    "stop": (_texts, "a string or a list of strings, none of them empty"),
    "ignore_eos": (lambda x: isinstance(x, bool | np.bool_), "True or False"),
    "n": (lambda x: whole_number(x) and 1 <= x <= _MOST_SAMPLES, f"a whole number from 1 to {_MOST_SAMPLES:,}"),
    "top_logprobs": (lambda x: whole_number(x) and x >= 0, "a whole number of at least 0"),
    "json_schema": (_is_schema, "a dict, JSON text or a Pydantic model"),
}
_FILTERS = "top_k", "top_p", "min_p"
_UNSET_MAX_LENGTH = 20  # what older releases of Transformers saved when nobody chose one
# Settings of a generation config that would change the tokens, and that we do not apply.
_NOT_APPLIED = """
    constraints dola_layers encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale max_time
    no_repeat_ngram_size num_beams num_return_sequences penalty_alpha token_healing top_h typical_p watermarking_config
""".split()  # noqa: SIM905


def unused_settings(config: GenerationConfig) -> dict[str, str]:
    """The settings that would change the tokens and are not applied, each with its value as text."""
    neutral = GenerationConfig._get_default_generation_params()
    values = {name: getattr(config, name, None) for name in _NOT_APPLIED}
    return {name: repr(x) for name, x in values.items() if x not in (None, neutral.get(name), [], 0)}


def warn_of_unused(config: GenerationConfig, known: Mapping[str, str] = {}, stacklevel: int = 3) -> None:
    """Warn of settings that are not applied, but for those `known` from an earlier warning."""
    if unused := [name for name, value in unused_settings(config).items() if known.get(name) != value]:
        message = f"These settings of the generation config are not applied: {', '.join(unused)}."
        warnings.warn(message, stacklevel=stacklevel)


def resolve(given: Mapping[str, Any], config: GenerationConfig, lengths: Sequence[int]) -> list[GenerationOptions]:
    """The options for prompts of these lengths. A list has a value for each, unless it is `stop`'s strings."""
    count = len(lengths)
    by_prompt: list[dict[str, Any]] = [{} for _ in lengths]
    for name, value in given.items():
        if name not in _RULES:
            raise InputError(f"There is no option {name!r}. The options are {', '.join(_RULES)}.")
        is_list = isinstance(value, list | tuple)
        is_stop_strings = is_list and name == "stop" and all(isinstance(x, str) for x in value)
        values = value if is_list and not is_stop_strings else [value] * count
        if len(values) != count:
            raise InputError(f"{name} has {len(values)} values for {count} prompts.")
        for options, own_value in zip(by_prompt, values, strict=True):
            options[name] = own_value
    return [_complete(options, config, length) for options, length in zip(by_prompt, lengths, strict=True)]


def check(given: Mapping[str, Any]) -> None:
    """Raise if an option is not valid. It needs no model."""
    resolve(given, GenerationConfig(), [1])


def _complete(given: Mapping[str, Any], config: GenerationConfig, length: int) -> GenerationOptions:
    """One prompt's options: those `given`, then the generation config's, and then the defaults."""
    given = {name: value for name, value in given.items() if value is not None}
    saved = {name: getattr(config, name) for name in ("max_new_tokens", "repetition_penalty")}
    if config.max_new_tokens is None and config.max_length not in (None, _UNSET_MAX_LENGTH):
        saved["max_new_tokens"] = max(config.max_length - length, 1)
    saved["stop"] = config.stop_strings
    if any(name in given for name in _FILTERS):  # a filter would have no effect on greedy decoding
        saved["temperature"] = config.temperature or 1.0
    elif config.do_sample:
        saved["temperature"] = 1.0 if config.temperature is None else config.temperature
    if given.get("temperature", saved.get("temperature", 0)) != 0:
        saved |= {name: getattr(config, name) for name in _FILTERS}
    values = {name: value for name, value in saved.items() if value is not None} | given
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    for name, value in values.items():
        valid, expected = _RULES[name]
        if not valid(value):
            where = "" if name in given else " in the checkpoint's generation config"
            raise InputError(f"{name} is {value!r}{where}, but it must be {expected}.")
    if values.get("temperature") and "seed" not in values:
        values["seed"] = _random_seed()
    return GenerationOptions(**values)


def _random_seed() -> int:
    """A seed from PyTorch's global generator, so that `torch.manual_seed` repeats it. All hosts take the first's."""
    return from_each(int(torch.randint(2**63 - 1, (), device="cpu")))[0]
