"""What the passes are told beside the program."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..matmuls import MatmulUse
from ..sharding_roles import Role


class LoRASlots(NamedTuple):
    """Room for `slots` adapters of up to `rank`. With `modules`, only in the modules whose names end so."""

    slots: int
    rank: int
    modules: tuple[str, ...] | None = None

    def covers(self, weight: str) -> bool:
        return self.modules is None or any(f".{weight}".endswith(f".{name}.weight") for name in self.modules)


@dataclass(frozen=True)
class PassOptions:
    """The target and the settings of one compilation. Weights go by their names.

    Attributes:
        devices: The tensor-parallel size.
        attention_groups: How many groups those devices form for data-parallel attention.
        stages: The pipeline-parallel size.
        kernel: "pallas" or "xla".
        roles: How each weight is to be sharded. One that is left out is replicated.
        quantize: How to store a weight that is only multiplied, or None to leave it as it is.
        cache_dtype: The KV cache's, if it is not that of the keys.
        lora_targets: The weights that adapters may change.
    """

    devices: int = 1
    stages: int = 1
    kernel: str = "xla"
    roles: Mapping[str, Role] = field(default_factory=dict)
    expert_parallel: bool = False
    attention_groups: int = 1
    quantize: Callable[[str, MatmulUse], Hashable] | None = None
    cache_dtype: str | None = None
    lora: LoRASlots | None = None
    lora_targets: frozenset[str] = frozenset()
    layer_loop: bool = True
