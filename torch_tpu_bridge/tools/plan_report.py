"""What `plan` returns, and how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import jax

from ..table import Table, in_units

_NO_COMPILER = "This is an estimate: the TPU compiler, which is in the tpu extra, has not seen these programs."


@dataclass(frozen=True)
class PlannedStep:
    """One step of a plan: its program for the TPU, its temporaries and its collectives.

    `tokens` are padded to `bucket`. Without libtpu nothing is `compiled`, and `temporary_bytes` is an estimate. If the
    model does not fit, the step is only `lowered` and the rest is empty.

    `other_collectives` are those of the embeddings and the head. Both counts are None where only the compiler can know
    them: on the dense route with several devices, without libtpu.
    """

    tokens: int
    bucket: int
    compiled: jax.stages.Compiled | None = field(default=None, repr=False)
    temporary_bytes: int = 0
    collectives_per_layer: dict[str, float] | None = field(default_factory=dict)
    other_collectives: dict[str, int] | None = field(default_factory=dict)
    lowered: jax.stages.Lowered | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Plan:
    """Whether a model fits a TPU slice, with its memory use and bounds on its speed.

    Bytes are on each device. Speeds are upper bounds from the chip's peak figures, in tokens a second.
    `decode_bound` is at a context of `max_model_len`, and `batch_decode_bound` is for `batch_sequences` sequences of
    `batch_context` tokens, which is as much as the cache holds.

    `evidence` is "compiler" if libtpu reported the temporaries, and "estimate" if they come from the program alone.

    If it does not fit, `advice` says why and what would, and `smallest_slice` is the first of its kind that does.
    `runs_as` names the class that was planned, and why. `cache_tokens` is the sum over the `attention_groups`.
    """

    model: str
    tpu: str
    devices: int
    route: str
    fits: bool
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    memory_bytes: int
    weight_bytes: int
    cache_bytes: int
    temporary_bytes: int
    cache_tokens: int
    decode_bound: float
    batch_decode_bound: float
    prefill_bound: float
    steps: tuple[PlannedStep, ...]
    smallest_slice: str | None = None
    advice: tuple[str, ...] = ()
    runs_as: str = ""
    evidence: Literal["compiler", "estimate"] = "compiler"
    batch_sequences: int = 0
    batch_context: int = 0
    attention_groups: int = 1

    def as_dict(self) -> dict[str, Any]:
        """The plan as a dict for JSON, without its programs."""
        programs = "lowered", "compiled"
        steps = [{name: value for name, value in vars(step).items() if name not in programs} for step in self.steps]
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"steps": steps}

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        estimated = self.evidence == "estimate"
        label = " (estimate)" if estimated else ""
        source = (
            "from the lowered program (temporaries are estimates)" if estimated else "as the TPU compiler reports them"
        )
        in_groups = f" in {self.attention_groups} attention groups" * (self.attention_groups > 1)
        memory = {
            "Available": in_units(self.memory_bytes),
            "Weights": in_units(self.weight_bytes),
            "Cache": f"{in_units(self.cache_bytes)}, for {self.cache_tokens:,} tokens{in_groups}",
            "Temporaries and logits": in_units(self.temporary_bytes) + label,
        }
        steps = {f"{step.bucket:,} tokens": _described(step) for step in self.steps if step.temporary_bytes}
        speeds = {
            "Decode, 1 sequence": _at(self.decode_bound, self.max_model_len),
            f"Decode, {self.batch_sequences} sequences": _at(self.batch_decode_bound, self.batch_context),
            f"Prefill, {self.max_num_batched_tokens:,} tokens": f"{self.prefill_bound:,.0f} tokens/s",
        }
        sections = {
            "Model": {"Runs as": self.runs_as} if self.runs_as else {},
            f"Memory on each of {self.devices} device(s)": memory,
            f"Steps, {source}": steps,
            "Upper bounds on speed, from the chip's peak figures (not measurements)": speeds if self.fits else {},
        }
        verdict = "fits" if self.fits else "does not fit"
        title = f"{self.model} {verdict} on {self.tpu} with {self.max_model_len:,} tokens of context."
        sizes = {"Weights": self.weight_bytes, "Cache": self.cache_bytes, f"Temporaries{label}": self.temporary_bytes}
        shares = {name: size / self.memory_bytes for name, size in sizes.items()}
        return Table(title, sections, [*self.advice, *([_NO_COMPILER] if estimated else [])], shares)


def _at(speed: float, context: int) -> str:
    return f"{speed:,.0f} tokens/s, at {context:,} tokens of context"


def _described(step: PlannedStep) -> str:
    collectives = "collectives unknown, since XLA places them when it compiles"
    if step.collectives_per_layer is not None and step.other_collectives is not None:
        collectives = f"{_listed(step.collectives_per_layer)} a layer, and {_listed(step.other_collectives)} besides"
    return f"{in_units(step.temporary_bytes)} of temporaries; {collectives}"


def _listed(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count:.3g} {kind}" for kind, count in counts.items()) or "no collective"
