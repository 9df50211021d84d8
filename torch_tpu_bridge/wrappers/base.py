"""What the runtime needs of a causal language model, whichever route it takes."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from jaxtyping import Float

from ..compile_cache.jit import Call, XlaCompiler
from ..compile_cache.store import DiskCache
from ..compiler.ir import Program, Value
from ..compiler.matmuls import MatmulUse, layer_number, matrices
from ..compiler.passes.lora import LoRASlots
from ..errors import InputError, UnsupportedError
from ..ops.hooks.rope import thresholds
from ..ops.tensor import jax_dtype
from ..parallel.layout import Layout
from ..parallel.placement import Placement
from ..progress import waiting
from ..tracing.fingerprint import fingerprint
from ..tracing.named_weights import NamedWeights
from ..weights.quantization.host import Encoding, HostQuantized
from ..weights.quantization.placement import QuantizedPlacement
from ..weights.quantization.scheme import Quantization
from ..weights.store import Params, ParamStore


class CompileOptions(NamedTuple):
    """Where and how a model is to run. `aux_layers` are layers whose inputs a step returns beside its hidden states."""

    compiler: XlaCompiler
    attention: str = "auto"
    layer_loop: bool = True
    quantization: Quantization = Quantization()
    adapters: LoRASlots | None = None
    aux_layers: tuple[int, ...] = ()
    expert_parallel: bool = False


class TokenInput(NamedTuple):
    """What a model is given of each token beside its id and position. It is zero for a plain token."""

    shape: tuple[int, ...] = ()
    dtype: Any = np.int32


# For each quantized weight: how it is held, and the axis of its inputs.
type Encodings = dict[str, tuple[Encoding, int]]


class CausalModel(ABC):
    """`hidden` is the width and dtype of what the head takes. `compiler` makes programs that depend on this model."""

    route: str
    impl = "vllm"
    why_not_paged: str | None = None
    why_it_reruns: str | None = None
    cache_failure: str | None = None  # what the model's code raised when it was given a cache
    module: Any
    param_store: ParamStore
    vocab_size: int
    hidden: tuple[int, Any]
    token_inputs: Mapping[str, TokenInput] = {}

    def __init__(self, weights: NamedWeights, options: CompileOptions, *settings: Any) -> None:
        if not isinstance(options.layer_loop, bool):
            raise InputError(f"layer_loop is {options.layer_loop!r}, but it must be True or False.")
        self.weights, self.options, self.mesh = weights, options, options.compiler.mesh
        self._fingerprint = fingerprint(weights)
        asked = options.quantization
        self._saved = asked.saved and asked.saved(weights.module)
        self.compiler = options.compiler.within(self.route, self._fingerprint.digest, settings, asked, self._saved)

    @property
    def implementation(self) -> str:
        """Whose class runs the model, and its name."""
        kind = type(self.module)
        if kind.__module__.startswith("transformers_modules."):
            return f"the checkpoint's own {kind.__name__} in TransformersForCausalLM"
        return f"Transformers' {kind.__name__} in TransformersForCausalLM"

    @property
    def _known(self) -> bool:
        """Whether the fingerprint covers all that a trace could depend on."""
        return self._fingerprint.complete

    def findings(self, *name: Any) -> DiskCache:
        """Where to keep what a trace found. Nowhere, if only another trace can tell whether that still holds."""
        return self.compiler.store.within(*name) if self._known else DiskCache()

    def _encodings(self, program: Program, names: Mapping[Value, str]) -> Encodings:
        asked, tensors = self.options.quantization, self.weights.tensors

        def encoding(name: str, use: MatmulUse) -> Encoding | None:
            if self._saved is not None:
                return self._saved.get(name)
            trained = isinstance(tensors[name], torch.nn.Parameter) and tensors[name].is_floating_point()
            return asked.encoding(name, tensors[name].ndim, use) if trained else None

        uses = {names[value]: use for value, use in matrices(program, names).items()} if asked.weights else {}
        return {name: (found, use.axis) for name, use in uses.items() if (found := encoding(name, use))}

    def _place(
        self,
        layouts: Mapping[str, Layout | None],
        encodings: Encodings,
        stacks: Sequence[Sequence[str]] = (),
        factors: Mapping[str, tuple[tuple[int, ...], Any]] = {},
    ) -> None:
        """`factors` are the shapes and types of the weights that the module does not hold."""
        tensors, asked, placements = self.weights.tensors, self.options.quantization, dict[str, Any]()
        for name, layout in layouts.items():
            shape, dtype = factors.get(name) or (tuple(tensors[name].shape), jax_dtype(tensors[name].dtype))
            plain = Placement(shape, np.dtype(dtype), layout, self.mesh)
            placements[name] = plain
            if held := encodings.get(name):
                placements[name] = QuantizedPlacement(plain, *held, asked.int8_inputs and held[0] == Encoding("int8"))
        self.param_store = ParamStore(placements, stacks, self.options.compiler)
        sizes = {name: tensors[name].numel() for name in layouts.keys() - factors if layer_number(name) is not None}
        if asked.weights and sum(sizes.get(name, 0) for name in encodings) < sum(sizes.values()) / 2:
            name = max(sizes.keys() - encodings.keys(), key=sizes.__getitem__)
            warnings.warn(f"Most of the layers' weights, such as {name}, are not held quantized.", stacklevel=2)

    def _recall[T](self, survey: Callable[[], T]) -> T:
        """What `survey` finds by tracing, or found for the same model before. It may be that it is not supported."""

        def found_or_refusal() -> T | UnsupportedError:
            try:
                with waiting("Tracing"):
                    return survey()
            except UnsupportedError as error:
                return error

        self._entry = self.findings("survey")
        if isinstance(found := self._entry.remember(found_or_refusal), UnsupportedError):
            raise found
        return found

    def _check_recalled(self, same: bool) -> None:
        """For a model that depends on something that its fingerprint misses."""
        if not same:
            self._entry.write(None)
            name = type(self.module).__name__
            raise InputError(f"{name} has changed since it entered the compile cache. Load it again to rebuild that.")

    def route_reasons(self) -> tuple[str, ...]:
        if not self.why_not_paged:
            return ("Its tokens meet only in attention that the kernel can express.",)
        reruns = [f"It reruns the whole sequence for each token. {self.why_it_reruns}."] if self.why_it_reruns else []
        return f"It cannot be paged. {self.why_not_paged}.", *reruns

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor | HostQuantized]]) -> Params:
        """Send named tensors, as in the module's `state_dict`, to their shards, one at a time."""
        return self._completed(self.weights.load(weights, self.param_store))

    def update_weights(self, params: Params, weights: Callable[[], Iterable[Any]]) -> None:
        """Change `params` in place, if all of `weights()` are fit to be loaded."""
        if self._saved:
            raise UnsupportedError(
                "The weights of a quantized checkpoint cannot be replaced. Use quantization instead."
            )
        deque(self.weights.checked(weights(), self.param_store), maxlen=0)
        for name, tensor in self.weights.checked(weights(), self.param_store):
            self.weights.put(params, self.param_store, name, tensor)
        params |= self._completed(params)

    def loading_calls(self) -> list[Call]:
        """The programs that loading runs."""
        return self.param_store.calls()

    def random_weights(self) -> Params:
        return self._completed(self.weights.random(self.param_store))

    def _completed(self, params: Params) -> Params:
        """With whatever a step takes beside the weights."""
        return params

    @abstractmethod
    def token_program(self) -> tuple[Program, Mapping[Value, str]]:
        """What a token goes through, and the names of its weights."""

    @abstractmethod
    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]: ...

    @abstractmethod
    def compute_logits(self, params: Params, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """Apply the head, and whatever the model does after it, to any rows of a step's hidden states."""

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        """Why two sequences with the same first tokens cannot share those tokens' pages, if they cannot."""
        if any(fixed < max_model_len for _, fixed in self._length_rules()):
            return "its rotary frequencies depend on the length of the prompt"
        return None

    def restart_length(self) -> int | None:
        """LongRoPE models that prepare their own inputs drop their cache when a sequence outgrows this length."""
        own = "prepare_inputs_for_generation" in vars(self._pytorch_class())
        return next((fixed for kind, fixed in self._length_rules() if own and kind == "longrope"), None)

    def _length_rules(self) -> list[tuple[str, int]]:
        """The kinds of rotary embedding that follow the sequence's length, and the lengths past which they do."""
        return [(kind, fixed) for *_, kind, fixed in thresholds(self.module)]

    def _pytorch_class(self) -> type:
        return type(self.module)
