"""How a model is partitioned over devices and hosts.

One worker drives all of a host's devices. So vLLM is told that the model is on one device, and the true sizes travel
in its `additional_config`.
"""

import math
import os
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .. import machine
from ..errors import InputError

if TYPE_CHECKING:
    import vllm.config

KEY = "torch_tpu_bridge_parallel"  # in `additional_config`
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # how libtpu arranges so many of a host's chips
_FIRST_PORT = 8476  # libtpu's own


class ParallelConfig(NamedTuple):
    """The parallel sizes of one data-parallel replica, and the number of replicas.

    The executor fills in `hosts`, and the address of the `coordinator` at which they meet.
    """

    tensor_parallel: int = 1
    stages: int = 1
    expert_parallel: bool = False
    replicas: int = 1
    hosts: int = 1
    coordinator: str | None = None

    @staticmethod
    def of(config: "vllm.config.VllmConfig") -> "ParallelConfig":
        """What `keep_in` stored in vLLM's config, or else the sizes of one device."""
        return ParallelConfig(*additional_config(config).get(KEY, ()))

    @property
    def devices(self) -> int:
        """How many devices one replica takes."""
        return self.tensor_parallel * self.stages

    def keep_in(self, config: "vllm.config.VllmConfig") -> None:
        """Store it in vLLM's config, with which it reaches every process."""
        additional_config(config)[KEY] = list(self)


def additional_config(config: "vllm.config.VllmConfig") -> dict[str, Any]:
    """`--additional-config`, which vLLM's annotation also allows to be any hashable object."""
    return cast(dict[str, Any], config.additional_config)


def show_as_single_device(parallel: "vllm.config.ParallelConfig") -> None:
    """Reset vLLM's own parallel config to that of one device."""
    parallel.tensor_parallel_size = 1
    parallel.pipeline_parallel_size = 1
    parallel.world_size = 1
    parallel.enable_expert_parallel = False
    parallel.dbo_schedule = "dispatch-combine-overlap"
    parallel.assigned_physical_gpu_ids = None


def claim_chips(parallel_config: ParallelConfig, replica: int) -> None:
    """Before JAX starts, show this process only its replica's share of the host's chips."""
    chips = machine.tpu_chips()
    count = math.ceil(parallel_config.devices / machine.devices_on_a_chip())
    if count >= chips and not replica:
        return
    first = replica * count
    if count not in _BOUNDS or first + count > chips:
        raise InputError(f"Replica {replica} cannot have {count} of this host's {chips} chips. Each takes 1, 2 or 4.")
    port = _FIRST_PORT + replica
    os.environ.update(
        TPU_VISIBLE_CHIPS=",".join(str(chip) for chip in range(first, first + count)),
        TPU_CHIPS_PER_PROCESS_BOUNDS=_BOUNDS[count],
        TPU_PROCESS_BOUNDS="1,1,1",
        TPU_PROCESS_PORT=str(port),
        TPU_PROCESS_ADDRESSES=f"localhost:{port}",
        CLOUD_TPU_TASK_ID="0",
    )
