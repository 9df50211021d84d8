"""How a model is partitioned over devices and hosts.

One worker drives all of a host's devices. So vLLM is told that the model is on one device, and the true sizes travel
in its `additional_config`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    import vllm.config

KEY = "torch_tpu_bridge_parallel"  # in `additional_config`


class ParallelConfig(NamedTuple):
    """The parallel sizes of one data-parallel replica, and the number of replicas.

    `tensor_parallel` counts all of a stage's devices, which form the `attention_groups`.

    The executor fills in `hosts`, and the address of the `coordinator` at which they meet.
    """

    tensor_parallel: int = 1
    stages: int = 1
    expert_parallel: bool = False
    replicas: int = 1
    hosts: int = 1
    coordinator: str | None = None
    device_ids: list[int] | None = None  # of all the replicas on this host, in turn
    attention_groups: int = 1
    is_launched: bool = False  # by torchrun or its like, each of whose processes is a replica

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
