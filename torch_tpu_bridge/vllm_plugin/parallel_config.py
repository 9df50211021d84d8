"""How a model is spread over devices. vLLM is told that it is whole, and the truth goes in its additional config."""

import os
from typing import Any, NamedTuple

from .. import machine
from ..errors import InputError

KEY = "torch_tpu_bridge_parallel"
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # how libtpu arranges so many of a host's chips
_FIRST_PORT = 8476  # libtpu's own


class ParallelConfig(NamedTuple):
    """For one replica. The executor fills in `hosts`, and the `coordinator` at which they meet."""

    tensor_parallel: int = 1
    stages: int = 1
    expert_parallel: bool = False
    replicas: int = 1
    hosts: int = 1
    coordinator: str | None = None

    @staticmethod
    def of(config: Any) -> "ParallelConfig":
        return ParallelConfig(*config.additional_config.get(KEY, ()))

    @property
    def devices(self) -> int:
        return self.tensor_parallel * self.stages

    def keep_in(self, config: Any) -> None:
        config.additional_config[KEY] = list(self)


def show_as_single_device(parallel: Any) -> None:
    parallel.tensor_parallel_size = parallel.pipeline_parallel_size = parallel.world_size = 1
    parallel.enable_expert_parallel, parallel.dbo_schedule = False, "dispatch-combine-overlap"
    parallel.assigned_physical_gpu_ids = None


def claim_chips(parallel_config: ParallelConfig, replica: int) -> None:
    """Before JAX starts, show this process only its replica's share of the host's chips."""
    chips, each = machine.tpu_chips(), machine.devices_on_a_chip()
    count = -(-parallel_config.devices // each)
    if count >= chips and not replica:
        return
    if count not in _BOUNDS or (replica + 1) * count > chips:
        raise InputError(f"Replica {replica} cannot have {count} of this host's {chips} chips. Each takes 1, 2 or 4.")
    os.environ.update(
        TPU_VISIBLE_CHIPS=",".join(str(replica * count + at) for at in range(count)),
        TPU_CHIPS_PER_PROCESS_BOUNDS=_BOUNDS[count],
        TPU_PROCESS_BOUNDS="1,1,1",
        TPU_PROCESS_PORT=str(_FIRST_PORT + replica),
        TPU_PROCESS_ADDRESSES=f"localhost:{_FIRST_PORT + replica}",
        CLOUD_TPU_TASK_ID="0",
    )
