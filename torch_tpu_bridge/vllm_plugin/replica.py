"""The model config of a data-parallel replica."""

from vllm.config import ModelConfig


class ReplicaConfig(ModelConfig):
    """A `ModelConfig` that is never an MoE's. `compat.run_replicas_independently` says why."""

    @property
    def is_moe(self) -> bool:
        return False
