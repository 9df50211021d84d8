"""The front door for vLLM: an out-of-tree platform. vLLM keeps the scheduler, the block manager and the server."""

import os


def register() -> str | None:
    """vLLM calls this by its entry point. Where it finds a platform of its own, we serve only if asked to."""
    from vllm.platforms import builtin_platform_plugins

    others = (detect for name, detect in builtin_platform_plugins.items() if name != "tpu")
    if not os.environ.get("MODEL_IMPL_TYPE") and any(detect() for detect in others):
        return None
    return f"{__name__}.platform.BridgePlatform"
