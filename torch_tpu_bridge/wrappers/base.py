"""What the runtime needs of a causal language model, whichever route it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from ..compile_cache.jit import Call, XlaCompiler
from ..compiler.graph import HiddenStates, RowSpec
from ..compiler.ir import Program
from ..errors import InputError, UnsupportedError
from ..ops.hooks.rope import thresholds
from ..tracing.named_weights import NamedWeights
from ..weights.conversion import Named
from ..weights.loader import WeightLoader
from ..weights.store import Params, ParamStore
from .cache_groups import CacheGroup, SlidingWindowGroup
from .options import CompileOptions
from .placing import WeightFormats


class CausalModel(ABC):
    """A module that has been traced, compiled and placed on a mesh. Its weights and its cache are passed in.

    Attributes:
        compiler: Makes the XLA programs that depend on this model.
        hidden: The `RowSpec` of each thing that its body gives for a token.
        token_inputs: What it takes of each token beside its id and position. They are zero for a plain token.
        page_share: The size of its pages, as a share of those with room for every layer.
        slots: How many state slots its cache has, if it has a recurrent state.
        has_state_table: Whether a batch tells it which state slots to read and write.
        cache_failure: What the model's code raised when it was given a cache.
    """

    route: str
    impl = "vllm"
    why_not_paged: str | None = None
    why_it_reruns: str | None = None
    cache_failure: str | None = None
    module: Any
    compiler: XlaCompiler
    param_store: ParamStore
    cache_groups: list[CacheGroup]
    page_share = 1.0
    slots = 1
    has_state_table = False
    vocab_size: int
    hidden: HiddenStates
    token_inputs: Mapping[str, RowSpec] = {}

    def __init__(self, weights: NamedWeights, options: CompileOptions) -> None:
        if not isinstance(options.layer_loop, bool):
            raise InputError(f"layer_loop is {options.layer_loop!r}, but it must be True or False.")
        self.weights = weights
        self.options = options
        self.formats = WeightFormats(weights, options.quantization)

    @abstractmethod
    def ir(self, after: str | None = None) -> Program:
        """The program that a token goes through, after the pass of that name, or after them all."""

    @abstractmethod
    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        """The arrays of a cache with so many pages in each attention group."""

    @abstractmethod
    def compute_logits(self, params: Params, hidden: HiddenStates) -> Float[Array, "rows vocab"]:
        """Apply the head, and whatever the model does after it, to any rows of a step's hidden states."""

    @property
    def mesh(self) -> Mesh:
        return self.options.compiler.mesh

    @property
    def implementation(self) -> str:
        """Whose class runs the model, and its name."""
        kind = type(self.module)
        if kind.__module__.startswith("transformers_modules."):
            return f"the checkpoint's own {kind.__name__} in TransformersForCausalLM"
        return f"Transformers' {kind.__name__} in TransformersForCausalLM"

    @property
    def gives_back_pages(self) -> bool:
        """Whether any of its layers keeps only the pages of its window."""
        return any(isinstance(group, SlidingWindowGroup) for group in self.cache_groups)

    def route_reasons(self) -> tuple[str, ...]:
        if not self.why_not_paged:
            recurrences = ", and in recurrences that we have primitives for" * self.has_state_table
            return (f"Its tokens meet only in attention that the kernel can express{recurrences}.",)
        reruns = [f"It reruns the whole sequence for each token. {self.why_it_reruns}."] if self.why_it_reruns else []
        return f"It cannot be paged. {self.why_not_paged}.", *reruns

    def hidden_shapes(self, tokens: int) -> HiddenStates:
        named = {name: row.for_tokens(tokens) for name, row in self.hidden.named.items()}
        return HiddenStates(self.hidden.last.for_tokens(tokens), named)

    @property
    def loader(self) -> WeightLoader:
        return WeightLoader(self.weights, self.param_store)

    def load_weights(self, weights: Iterable[Named]) -> Params:
        """Send named tensors, as in the module's `state_dict`, to their shards, one at a time."""
        return self._after_loading(self.loader.load(weights))

    def random_weights(self) -> Params:
        return self._after_loading(self.loader.random())

    def update_weights(self, params: Params, weights: Callable[[], Iterable[Named]]) -> None:
        """Change `params` in place, if all of `weights()` are valid."""
        if self.formats.saved:
            raise UnsupportedError(
                "The weights of a quantized checkpoint cannot be replaced. Use quantization instead."
            )
        self.reload_weights(params, weights)

    def reload_weights(self, params: Params, weights: Callable[[], Iterable[Named]]) -> None:
        """As `update_weights`, for weights in the format of its own checkpoint."""
        self.loader.update(params, weights)
        params |= self._after_loading(params)

    def loading_calls(self) -> list[Call]:
        """The programs that loading runs."""
        return self.param_store.calls()

    def _after_loading(self, params: Params) -> Params:
        """The weights, with whatever else a step takes that follows from them."""
        return params

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        """Why two sequences with the same first tokens cannot share those tokens' pages, if they cannot."""
        if any(length < max_model_len for _, length in self._rope_thresholds()):
            return "its rotary frequencies depend on the length of the prompt"
        return None

    def restart_length(self) -> int | None:
        """The length past which a LongRoPE model that prepares its own inputs drops its cache, and starts again."""
        if "prepare_inputs_for_generation" not in vars(self._pytorch_class()):
            return None
        return next((length for kind, length in self._rope_thresholds() if kind == "longrope"), None)

    def _rope_thresholds(self) -> list[tuple[str, int]]:
        """The kinds of RoPE that follow the sequence's length, and the lengths past which they do."""
        return [(kind, length) for *_, kind, length in thresholds(self.module)]

    def _pytorch_class(self) -> type:
        return type(self.module)
