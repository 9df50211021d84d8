"""The model that `load` returns."""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..compiler.printer import to_text
from ..errors import BridgeError, InputError, UnsupportedError
from ..progress import quiet
from ..runtime.vision.encoder import VisionEncoder
from ..weights.adapter import Adapter
from ..weights.conversion import Conversion
from ..weights.updates import NameMap, WeightUpdate
from .chat import TEMPLATE_OPTIONS, Conversation, as_text, check_conversation, template_arguments, warn_of_ignored
from .constraints import Constraints
from .detokenizer import IncrementalDetokenizer
from .engine import Engine
from .grammar import JsonGrammar
from .images import MultimodalPrompt, has_media, media_in, render, with_media
from .options import GenerationOptions, resolve, unused_settings, warn_of_unused, whole_number
from .padding import TOKENIZER_OUTPUTS, unpack, unpadded, warn_of_padding
from .replicas import Replicas
from .request import Completion, Request
from .summary import summary

type Prompt = str | Sequence[int]
type Prompts = Prompt | Sequence[Prompt] | Mapping[str, Any]


class _Lease:
    """Frees the devices once a model and its copies are gone, though a cycle may hold their engine for longer."""

    def __init__(self, engines: Sequence[Engine], encoder: VisionEncoder | None) -> None:
        def free() -> None:
            for engine in engines:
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
        replicas: Sequence[Engine] = (),
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.generation_config = generation_config
        self.max_model_len = engine.step.limits.max_model_len
        self.route = engine.step.model.route
        self.route_reasons = engine.step.model.route_reasons()
        self.impl = engine.step.model.impl
        self._engine = engine
        self._replicas = Replicas([engine, *replicas])
        self._adapter = adapter
        self._encoder = encoder
        self._unused_at_load = unused_settings(generation_config)
        self._lease = _Lease(self._replicas.engines, encoder)

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, route={self.route!r}, tensor_parallel={self._engine.step.model.mesh.axis_sizes[-1]})"
        )

    def __str__(self) -> str:
        return summary(self.name, self._replicas.engines).text()

    def _repr_html_(self) -> str:
        return summary(self.name, self._replicas.engines).html()

    def generate(
        self, prompts: Prompts | None = None, *, attention_mask: Any = None, **options: Any
    ) -> list[Completion]:
        """Continue each prompt, which is a string or a list of token ids.

        A padded batch needs its `attention_mask`. A tokenizer's output may be given whole, or as `**inputs`.
        A prompt with an image is `{"prompt": text, "multi_modal_data": {"image": image}}`, as in vLLM.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `seed`, `stop`, `ignore_eos`, `n`, `top_logprobs` and `json_schema`. Each takes one value,
        or a list with one for each prompt. What is not given comes from `generation_config`. With `n`, each prompt's
        completions come in a row.
        """
        batch = self._batch(prompts, attention_mask, options)
        return [request.completion() for request in self._finish(self._requests(batch, options))]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Answer a conversation of `{"role": ..., "content": ...}` messages, or each of a list of them.

        For a vision-language model, content may be a list of parts as Transformers takes them, with images among them.

        Args:
            tools: Functions or their JSON schemas, which the chat template shows to the model.
            chat_template_kwargs: Variables for the template, such as `enable_thinking`.
            continue_final_message: Go on with the last message, in place of starting a new one.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        arguments = template_arguments(tools, chat_template_kwargs, continue_final_message)
        batch = [self._render(each, arguments) for each in (messages if several else [messages])]
        return [request.completion() for request in self._finish(self._requests(batch, options))]

    def stream(self, prompt: Prompt | Conversation | Mapping[str, Any], **options: Any) -> Iterator[str]:
        """Yield the continuation of one prompt or conversation in pieces, which add up to `generate`'s text."""
        self._need_tokenizer("streaming text")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            raise InputError("stream takes one prompt, not a list of them.")
        if is_chat:
            given = {name: options.pop(name) for name in TEMPLATE_OPTIONS if name in options}
            batch = [self._render(prompt, template_arguments(**given))]
        else:
            batch = self._batch(prompt, options.pop("attention_mask", None), options)
        if len(batch) != 1:
            raise InputError(f"stream takes one prompt, not {len(batch)}.")
        request, *others = self._requests(batch, options)
        if others or request.top:
            raise InputError("stream gives only the text of one completion. Use generate for n and top_logprobs.")
        return self._pieces(request)

    def score(
        self, prompts: Prompts | None = None, *, attention_mask: Any = None, return_greedy: bool = False, **inputs: Any
    ) -> list[list[Any]]:
        """For each prompt, the log-probability of every token after the first. Padding is left out as by `generate`.

        With `return_greedy`, each is a pair: the log-probability, and whether greedy decoding would choose that token.
        """
        batch = self._batch(prompts, attention_mask, inputs)
        if inputs:
            raise InputError(f"score has no option {min(inputs)!r}.")
        if not isinstance(return_greedy, bool):
            raise InputError(f"return_greedy is {return_greedy!r}, but it must be True or False.")
        requests = [Request(tokens, len(tokens), top=int(return_greedy)) for tokens in self._encode_all(batch, room=0)]
        self._finish([request for request in requests if request.pending])
        return [request.scores() for request in requests]

    def ir(self, after: str | None = None) -> str:
        """The program that a token goes through, as text, after the compiler pass of that name or after them all.

        "trace" gives it before any pass. The text is for reading, and its form may change.
        """
        return to_text(self._engine.step.model.ir(after))

    def sync_weights(self, weights: Any, mapping: NameMap = None) -> None:
        """Replace some or all of the weights, and compile nothing. If any is not valid, none is changed.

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
            conversion = Conversion(model.module)
            if adapter:
                return adapter.merged(conversion(update, strict=True))
            return update.converted(conversion, model.mesh)

        self._replicas.update(stream)

    def close(self) -> None:
        """Free the devices now, whatever still refers to the model, such as a notebook's last traceback."""
        self._lease.end()

    def _finish(self, requests: list[Request]) -> list[Request]:
        deque(self._replicas.run(requests), maxlen=0)
        for request in requests:
            self._check(request, request.logprobs)
        return requests

    def _pieces(self, request: Request) -> Iterator[str]:
        assert request.detokenizer
        sent = 0
        with closing(self._replicas.run([request])) as steps:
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
        if request.grammar:
            request.grammar.check()
        if request.no_token_left:
            within = " within json_schema" if request.grammar else ""
            raise InputError(
                f"The generation config leaves no token to choose{within} after {len(request.logprobs)} new ones. "
                "See its suppress_tokens, begin_suppress_tokens, bad_words_ids and minimum lengths."
            )
        if any(map(math.isnan, logprobs)):
            raise BridgeError(f"{self.name} computed NaN. Check its weights, or load it in float32.")

    def _batch(self, prompts: Any, attention_mask: Any, keywords: dict[str, Any]) -> list[Any]:
        """The prompts without their padding. What a tokenizer's output added to `keywords` is taken out of them."""
        fields = {name: keywords.pop(name, None) for name in TOKENIZER_OUTPUTS} | {"attention_mask": attention_mask}
        batch, mask = unpack([prompts] if has_media(prompts) else prompts, fields)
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
        lengths = [len(each) for each in encoded]
        return [
            self._request(tokens, options, end_tokens, constraints)
            for tokens, asked in zip(encoded, resolve(given, self.generation_config, lengths), strict=True)
            for options in asked.samples()
        ]

    def _request(
        self, tokens: list[int], options: GenerationOptions, end_tokens: set[int], constraints: Constraints | None
    ) -> Request:
        vocab_size = self._engine.step.model.vocab_size
        if options.top_logprobs > vocab_size:
            raise InputError(f"top_logprobs is {options.top_logprobs}, but there are only {vocab_size} tokens.")
        if options.stop:
            self._need_tokenizer("stop strings")
        grammar = None
        if options.json_schema is not None:
            grammar = JsonGrammar(options.json_schema, self._need_tokenizer("json_schema"), vocab_size, end_tokens)
        detokenizer = None if self.tokenizer is None else IncrementalDetokenizer(self.tokenizer, tokens, options.stop)
        return Request(
            tokens=list(tokens),
            length=min(len(tokens) + options.max_new_tokens, self.max_model_len),
            options=options,
            detokenizer=detokenizer,
            end_tokens=() if options.ignore_eos else end_tokens,
            images=getattr(tokens, "images", None),
            constraints=constraints,
            grammar=grammar,
            top=options.top_logprobs,
        )

    def _encode_all(self, batch: list[Any], room: int) -> list[list[int]]:
        names = ["The prompt"] if len(batch) == 1 else [f"Prompt {index}" for index in range(len(batch))]
        return [self._encode(prompt, name, room) for prompt, name in zip(batch, names, strict=True)]

    def _encode(self, prompt: Any, name: str, room: int) -> list[int]:
        if has_media(prompt):
            if not (self._encoder and room):
                raise UnsupportedError(f"{name} has multi_modal_data, but only text is taken here.")
            prompt = with_media(self._encoder, prompt, self.max_model_len)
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

    def _render(self, messages: Any, arguments: Mapping[str, Any]) -> list[int]:
        tokenizer = self._need_tokenizer("chat")
        by_processor = self._encoder and self._encoder.processor.chat_template
        template = by_processor or tokenizer.chat_template or arguments.get("chat_template")
        if not template:
            raise InputError(f"{self.name} has no chat template. Use generate with a plain prompt.")
        check_conversation(messages)
        if self._encoder and by_processor:
            tokens: list[int] = render(self._encoder, messages, arguments, self.max_model_len)
        elif kinds := media_in(messages):
            raise UnsupportedError(f"{self.name} takes only text here, and the conversation has {min(kinds)}.")
        else:
            tokens = self._tokenize(as_text(self.name, tokenizer, messages, arguments), special=False)
        warn_of_ignored(self.name, template, arguments)
        return tokens

    def _tokenize(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: {error}") from error
        return self._need_tokenizer("text prompts").encode(text, add_special_tokens=special, verbose=False)

    def _need_tokenizer(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer, which is needed for {purpose}. Give load a tokenizer, or use token ids."
            )
        return self.tokenizer
