"""What a loaded model shows of itself."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..parallel.mesh import AXIS, stages_of
from ..parallel.placement import Placement
from ..runtime.cache import token_capacity, weight_bytes
from ..runtime.memory import bytes_on_each_device
from ..table import Table, in_units
from ..weights.quantization.placement import QuantizedPlacement
from ..wrappers.base import CausalModel
from .engine import Engine


def summary(name: str, engines: Sequence[Engine]) -> Table:
    """The table that a `Model` prints: its class, mesh, memory and sharding."""
    engine = engines[0]
    model = engine.step.model
    limits = engine.step.limits
    mesh = model.mesh
    cache = bytes_on_each_device(model.cache_shapes(engine.pages, limits.page_size))
    sections = {
        "Model": {
            "Class": type(model.module).__name__ + " (a Flax override)" * (model.impl == "flax_nnx"),
            "Route": f"{model.route}. {' '.join(model.route_reasons())}",
            "Context": f"{limits.max_model_len:,} tokens, and up to {limits.max_num_seqs} sequences in a step",
        },
        "Mesh": {
            "Devices": f"{len(engines) * mesh.size} x {mesh.devices.flat[0].device_kind}",
            "Tensor parallel": f"{mesh.shape[AXIS]}" + ", with whole experts" * model.options.expert_parallel,
            "Pipeline stages": f"{stages_of(mesh)}",
            "Data parallel": f"{len(engines)}",
        },
        "Memory on each device": {
            "Weights": in_units(weight_bytes(model)),
            "Cache": f"{in_units(cache)}, for {token_capacity(model, limits, engine.pages):,} tokens",
        },
        "Sharding": _sharding(model),
    }
    if encoder := sum(model.weights.tensors[name].nbytes for name in model.weights.on_host):
        sections["Memory on each device"]["Image encoder"] = f"up to {in_units(encoder)}, from the first image on"
    return Table(name, sections)


def _sharding(model: CausalModel) -> dict[str, str]:
    """A row for each weight, with its type, shape and sharding. Those that differ only in their layer share one."""
    rows = defaultdict[str, dict[str, None]](dict)
    for name, held in model.param_store.placements.items():
        plain = held if isinstance(held, Placement) else held.plain
        kind = held.encoding.dtype if isinstance(held, QuantizedPlacement) else plain.dtype
        layout = plain.layout
        place = "replicated"
        if layout and model.mesh.shape[AXIS] > 1:
            part = [layout.index.shape[1] if at == layout.axis else size for at, size in enumerate(plain.shape)]
            place = f"{_shape(part)} on each device"
        rows[re.sub(r"\.\d+\.", ".*.", name)][f"{kind} {_shape(plain.shape)}, {place}"] = None
    return {name: "; ".join(forms) for name, forms in rows.items()}


def _shape(sizes: Iterable[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
