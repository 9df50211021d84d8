"""What the runtime needs of a causal language model, whichever route it takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import jax
import torch
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from ..ops.rope import thresholds
from ..sharding.placement import Placement
from .weights import Params, Weights


class CausalModel(ABC):
    route: str
    why_not_paged: str | None = None
    why_it_reruns: str | None = None
    module: Any
    mesh: Mesh
    weights: Weights
    placements: dict[str, Placement]
    vocab_size: int

    def route_reasons(self) -> tuple[str, ...]:
        if not self.why_not_paged:
            return ("Its tokens meet only in attention that the kernel can express.",)
        reruns = [f"It reruns the whole sequence for each token. {self.why_it_reruns}."] if self.why_it_reruns else []
        return f"It cannot be paged. {self.why_not_paged}.", *reruns

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Params:
        """Send named tensors, as in the module's `state_dict`, to their shards, one at a time."""
        return self.weights.load(weights, self.placements)

    def random_weights(self) -> Params:
        return self.weights.random(self.placements)

    @abstractmethod
    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]: ...

    @abstractmethod
    def compute_logits(self, params: Params, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """Apply the head, and whatever the model does after it, to any rows of a step's hidden states."""

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        """Why two sequences with the same first tokens cannot share those tokens' pages, if they cannot."""
        if any(fixed < max_model_len for *_, fixed in thresholds(self.module)):
            return "its rotary frequencies depend on the length of the prompt"
        return None

    def restart_length(self) -> int | None:
        """LongRoPE models that prepare their own inputs drop their cache when a sequence outgrows this length."""
        own = "prepare_inputs_for_generation" in vars(type(self.module))
        return next((fixed for *_, kind, fixed in thresholds(self.module) if own and kind == "longrope"), None)
