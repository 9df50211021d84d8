"""What `plan` returns, and how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import jax

from ..table import Table, in_units


@dataclass(frozen=True)
class PlannedStep:
    """One step of a plan, with what the TPU compiler reports of it.

    `tokens` are padded to `bucket`. If the model does not fit, nothing is `compiled` and the rest is empty.
    `other_collectives` are those of the embeddings and the head.
    """

    tokens: int
    bucket: int
    compiled: jax.stages.Compiled | None = field(default=None, repr=False)
    temporary_bytes: int = 0
    collectives_per_layer: dict[str, float] = field(default_factory=dict)
    other_collectives: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Whether a model fits a TPU slice, with its memory use and bounds on its speed.

    Bytes are on each device. Speeds are upper bounds from the chip's peak figures, in tokens a second.

    If it does not fit, `advice` says why and what would, and `smallest_slice` is the first of its kind that does.
    `runs_as` names the class that was planned, and why.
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

    def as_dict(self) -> dict[str, Any]:
        """For JSON: all but the compiled programs."""
        steps = [{name: value for name, value in vars(step).items() if name != "compiled"} for step in self.steps]
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"steps": steps}

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        memory = {
            "Available": in_units(self.memory_bytes),
            "Weights": in_units(self.weight_bytes),
            "Cache": f"{in_units(self.cache_bytes)}, for {self.cache_tokens:,} tokens",
            "Temporaries and logits": in_units(self.temporary_bytes),
        }
        steps = {f"{step.bucket:,} tokens": _described(step) for step in self.steps if step.compiled}
        speeds = {
            "Decode, 1 sequence": f"{self.decode_bound:,.0f} tokens/s",
            f"Decode, {self.max_num_seqs} sequences": f"{self.batch_decode_bound:,.0f} tokens/s",
            f"Prefill, {self.max_num_batched_tokens:,} tokens": f"{self.prefill_bound:,.0f} tokens/s",
        }
        sections = {
            "Model": {"Runs as": self.runs_as} if self.runs_as else {},
            f"Memory on each of {self.devices} device(s)": memory,
            "Steps, as the TPU compiler reports them": steps,
            "Upper bounds on speed, from the chip's peak figures (not measurements)": speeds if self.fits else {},
        }
        verdict = "fits" if self.fits else "does not fit"
        title = f"{self.model} {verdict} on {self.tpu} with {self.max_model_len:,} tokens of context."
        sizes = {"Weights": self.weight_bytes, "Cache": self.cache_bytes, "Temporaries": self.temporary_bytes}
        shares = {name: size / self.memory_bytes for name, size in sizes.items()}
        return Table(title, sections, self.advice, shares)


def _described(step: PlannedStep) -> str:
    collectives = f"{_listed(step.collectives_per_layer)} a layer, and {_listed(step.other_collectives)} besides"
    return f"{in_units(step.temporary_bytes)} of temporaries; {collectives}"


def _listed(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count:.3g} {kind}" for kind, count in counts.items()) or "no collective"
