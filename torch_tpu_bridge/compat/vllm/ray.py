"""Patches to vLLM's use of Ray."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ..patching import replaced


def own_placement_group(executor: ModuleType) -> AbstractContextManager[None]:
    """Within this, the Ray executor's module takes the config's placement group unchecked.

    vLLM refuses a placement group that gives a worker several chips. Drop this when it does not.
    """
    return replaced(executor, "initialize_ray_cluster", lambda parallel_config: None)


def ray_device_key(platform: type, resource: str) -> AbstractContextManager[None]:
    """Within this, vLLM starts a worker in each bundle that holds the Ray resource `resource`.

    It goes by a constant of the platform, and the bundles of simulated hosts hold CPUs and no TPU. Drop this when an
    executor can name its bundles.
    """
    return replaced(platform, "ray_device_key", resource)


def say_how_to_get_ray(ray_utils: Any, advice: str) -> None:
    """Give `advice` when Ray is needed and missing.

    vLLM refuses Ray's absence before a platform is asked, and names no version. Drop this when one is asked.
    """

    def refuse() -> None:
        raise ValueError(f"Serving on several hosts needs Ray. {advice}.")

    ray_utils.assert_ray_available = refuse
