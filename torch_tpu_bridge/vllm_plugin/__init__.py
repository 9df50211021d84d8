"""An out-of-tree platform plugin for vLLM. vLLM keeps the scheduler, the block manager and the server."""

import os


def register() -> str | None:
    """The plugin's entry point: the path of our platform class, or None to stay out.

    Where vLLM finds a platform of its own, we serve only if `MODEL_IMPL_TYPE` asks us to.
    """
    from vllm.platforms import builtin_platform_plugins

    detectors = (detect for name, detect in builtin_platform_plugins.items() if name != "tpu")
    if not os.environ.get("MODEL_IMPL_TYPE") and any(detect() for detect in detectors):
        return None
    return f"{__name__}.platform.BridgePlatform"
