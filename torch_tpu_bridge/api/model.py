"""The model that `load` returns."""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import jinja2
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..compiler.printer import to_text
from ..errors import BridgeError, InputError, UnsupportedError
from ..progress import quiet
from ..runtime.vision_encoder import VisionEncoder
from ..weights.adapter import Adapter
from ..weights.conversion import Conversion
from ..weights.updates import NameMap, WeightUpdate
from .constraints import Constraints
from .detokenizer import IncrementalDetokenizer
from .engine import Engine
from .images import MultimodalPrompt, media_in, render
from .options import resolve, unused_settings, warn_of_unused, whole_number
from .padding import TOKENIZER_OUTPUTS, unpack, unpadded, warn_of_padding
from .request import Completion, Request
from .summary import summary

type Prompt = str | Sequence[int]
type Prompts = Prompt | Sequence[Prompt] | Mapping[str, Any]
type Conversation = Sequence[Mapping[str, Any]]


class _Lease:
    """Frees the devices once a model and its copies are gone, though a cycle may hold their engine for longer."""

    def __init__(self, engine: Engine, encoder: VisionEncoder | None) -> None:
        def free() -> None:
            engine.close()
            if encoder:
                encoder.release()

        self.end: Any = weakref.finalize(self, free)
        self.end.atexit = False  # a daemon thread may still be in a step


class Model:
    """A causal language model on its devices. Make one with `load`. Threads may share it."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase | None,
        generation_config: GenerationConfig,
        *,
        adapter: Adapter | None = None,
        encoder: VisionEncoder | None = None,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.generation_config = generation_config
        self.max_model_len = engine.step.limits.max_model_len
        self.route = engine.step.model.route
        self.route_reasons = engine.step.model.route_reasons()
        self.impl = engine.step.model.impl
        self._engine = engine
        self._adapter = adapter
        self._encoder = encoder
        self._unused_at_load = unused_settings(generation_config)
        self._lease = _Lease(engine, encoder)

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, route={self.route!r}, tensor_parallel={self._engine.step.model.mesh.axis_sizes[-1]})"
        )

    def __str__(self) -> str:
        return summary(self.name, self._engine).text()

    def _repr_html_(self) -> str:
        return summary(self.name, self._engine).html()

    def generate(
        self, prompts: Prompts | None = None, *, attention_mask: Any = None, **options: Any
    ) -> list[Completion]:
        """Continue each prompt, which is a string or a list of token ids.

        A padded batch needs its `attention_mask`. A tokenizer's output may be given whole, or as `**inputs`.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `seed`, `stop` and `ignore_eos`. Each takes one value, or a list with one for each
        prompt. What is not given comes from `generation_config`.
        """
        batch = self._batch(prompts, attention_mask, options)
        return [request.completion() for request in self._finish(self._requests(batch, options))]

    def chat(self, messages: Conversation | Sequence[Conversation], **options: Any) -> list[Completion]:
        """Answer a conversation of `{"role": ..., "content": ...}` messages, or each of a list of them.

        For a vision-language model, content may be a list of parts as Transformers takes them, with images among them.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch = [self._render(each) for each in (messages if several else [messages])]
        return [request.completion() for request in self._finish(self._requests(batch, options))]

    def stream(self, prompt: Prompt | Conversation | Mapping[str, Any], **options: Any) -> Iterator[str]:
        """Yield the continuation of one prompt or conversation in pieces, which add up to `generate`'s text."""
        self._need_tokenizer("streaming text")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            raise InputError("stream takes one prompt, not a list of them.")
        batch = [self._render(prompt)] if is_chat else self._batch(prompt, options.pop("attention_mask", None), options)
        if len(batch) != 1:
            raise InputError(f"stream takes one prompt, not {len(batch)}.")
        return self._pieces(*self._requests(batch, options))

    def score(self, prompts: Prompts | None = None, *, attention_mask: Any = None, **inputs: Any) -> list[list[float]]:
        """For each prompt, the log-probability of every token after the first. Padding is left out as by `generate`."""
        batch = self._batch(prompts, attention_mask, inputs)
        if inputs:
            raise InputError(f"score has no option {min(inputs)!r}.")
        requests = [Request(tokens, len(tokens)) for tokens in self._encode_all(batch, room=0)]
        self._finish([request for request in requests if request.pending])
        return [request.logprobs for request in requests]

    def ir(self, after: str | None = None) -> str:
        """The program that a token goes through, as text, after the compiler pass of that name or after them all.

        "trace" gives it before any pass. The text is for reading, and its form may change.
        """
        return to_text(self._engine.step.model.ir(after))

    def sync_weights(self, weights: Any, mapping: NameMap = None) -> None:
        """Replace some or all of the weights, and compile nothing. If any is not fit, none is changed.

        Args:
            weights: A module, or PyTorch, JAX or NumPy arrays by name, in a dict, nested dicts or a list of pairs.
                A module must have this model's layers and settings. Its PEFT adapters are merged into a copy.
            mapping: A dict or a function from those names to the model's. A name that maps to None is left out.
        """
        update = WeightUpdate(weights, mapping)
        model = self._engine.step.model
        update.check(model.module, model.module.config)
        adapter = None if update.has_adapters else self._adapter
        if adapter:
            warnings.warn(f"These are taken as base weights, and {adapter.name} is added to them.", stacklevel=2)

        def stream() -> Iterator[Any]:
            converted = Conversion(model.module)(update, strict=True)
            return adapter.merged(converted) if adapter else converted

        self._engine.update(lambda params: model.update_weights(params, stream))

    def close(self) -> None:
        """Free the devices now, whatever still refers to the model, such as a notebook's last traceback."""
        self._lease.end()

    def _finish(self, requests: list[Request]) -> list[Request]:
        deque(self._engine.run(requests), maxlen=0)
        for request in requests:
            self._check(request, request.logprobs)
        return requests

    def _pieces(self, request: Request) -> Iterator[str]:
        assert request.detokenizer
        sent = 0
        with closing(self._engine.run([request])) as steps:
            while True:
                with quiet(sent > 0):  # a clock would write over the text so far
                    if next(steps, steps) is steps:
                        break
                self._check(request, request.logprobs[-1:])
                if piece := request.detokenizer.settled()[sent:]:
                    sent += len(piece)
                    yield piece
        if rest := request.detokenizer.text[sent:]:
            yield rest

    def _check(self, request: Request, logprobs: list[float]) -> None:
        if request.no_token_left:
            raise InputError(
                f"The generation config leaves no token to choose after {len(request.logprobs)} new ones. "
                "See its suppress_tokens, begin_suppress_tokens, bad_words_ids and minimum lengths."
            )
        if any(map(math.isnan, logprobs)):
            raise BridgeError(f"{self.name} computed NaN. Check its weights, or load it in float32.")

    def _batch(self, prompts: Any, attention_mask: Any, keywords: dict[str, Any]) -> list[Any]:
        """The prompts without their padding. What a tokenizer's output added to `keywords` is taken out of them."""
        fields = {name: keywords.pop(name, None) for name in TOKENIZER_OUTPUTS} | {"attention_mask": attention_mask}
        batch, mask = unpack(prompts, fields)
        if mask is not None:
            return unpadded(batch, mask)
        config = self._engine.step.model.module.config.get_text_config(decoder=True)
        warn_of_padding(batch, self.tokenizer, [self.generation_config, config])
        return batch

    def _requests(self, batch: list[Any], given: Mapping[str, Any]) -> list[Request]:
        encoded = self._encode_all(batch, room=1)
        end = self.generation_config.eos_token_id
        end_tokens = {end} if isinstance(end, int) else set(end or ())
        warn_of_unused(self.generation_config, self._unused_at_load, stacklevel=4)
        constraints = Constraints.of(self.generation_config, end_tokens, self._engine.step.model.vocab_size)
        requests = []
        for tokens, options in zip(
            encoded, resolve(given, self.generation_config, [len(each) for each in encoded]), strict=True
        ):
            if options.stop:
                self._need_tokenizer("stop strings")
            length = min(len(tokens) + options.max_new_tokens, self.max_model_len)
            detokenizer = (
                None if self.tokenizer is None else IncrementalDetokenizer(self.tokenizer, tokens, options.stop)
            )
            ends = () if options.ignore_eos else end_tokens
            images = getattr(tokens, "images", None)
            requests.append(
                Request(list(tokens), length, options, detokenizer, ends, images=images, constraints=constraints)
            )
        return requests

    def _encode_all(self, batch: list[Any], room: int) -> list[list[int]]:
        names = ["The prompt"] if len(batch) == 1 else [f"Prompt {index}" for index in range(len(batch))]
        return [self._encode(prompt, name, room) for prompt, name in zip(batch, names, strict=True)]

    def _encode(self, prompt: Any, name: str, room: int) -> list[int]:
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"{name} must be a string or a list of token ids, not {type(prompt).__name__}.")
        tokens = self._tokenize(prompt, special=True) if prompt and isinstance(prompt, str) else prompt
        if not tokens:
            raise InputError(f"{name} is empty.")
        if len(tokens) + room > self.max_model_len:
            leaving = ", which must leave room for a new one" if room else ""
            cure = "Shorten it, or load the model with a larger max_model_len if it has one."
            raise InputError(
                f"{name} has {len(tokens)} tokens, but max_model_len is {self.max_model_len}{leaving}. {cure}"
            )
        if isinstance(tokens, MultimodalPrompt):
            return tokens
        vocab_size = self._engine.step.model.vocab_size
        for token in tokens:
            if not whole_number(token) or not 0 <= token < vocab_size:
                raise InputError(f"{name} has the token id {token!r}, but ids run from 0 to {vocab_size - 1}.")
        return [int(token) for token in tokens]

    def _render(self, messages: Any) -> list[int]:
        tokenizer = self._need_tokenizer("chat")
        by_processor = self._encoder and self._encoder.processor.chat_template
        if not (tokenizer.chat_template or by_processor):
            raise InputError(f"{self.name} has no chat template. Use generate with a plain prompt.")
        listed = isinstance(messages, list | tuple) and messages
        if not listed or not all(
            isinstance(m, Mapping) and "role" in m and {"content", "tool_calls"} & m.keys() for m in messages
        ):
            raise InputError('A conversation must be a list of messages like {"role": "user", "content": "Hello"}.')
        if self._encoder and by_processor:
            return render(self._encoder, messages, self.max_model_len)
        if kinds := media_in(messages):
            raise UnsupportedError(f"{self.name} takes only text here, and the conversation has {min(kinds)}.")
        try:
            text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template of {self.name} refused the conversation: {error}") from error
        return self._tokenize(str(text), special=False)

    def _tokenize(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: {error}") from error
        return self._need_tokenizer("text prompts").encode(text, add_special_tokens=special, verbose=False)

    def _need_tokenizer(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer, which is needed for {purpose}. Token ids work without one."
            )
        return self.tokenizer
