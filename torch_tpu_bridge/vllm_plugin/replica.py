"""A model config for data parallelism. It is a class and not a patch, so that it reaches each replica's process."""

from vllm.config import ModelConfig


class ReplicaConfig(ModelConfig):
    """vLLM steps the replicas of a mixture of experts together, since its own share experts. Ours share nothing."""

    @property
    def is_moe(self) -> bool:
        return False
