"""What `--data-parallel-size` stands for: attention groups in one engine, or replicas that share nothing.

It runs in vLLM's front end, so it must not start JAX.
"""

from typing import TYPE_CHECKING

from vllm import envs
from vllm.logger import init_logger

from .. import machine
from ..errors import InputError
from .parallel_config import additional_config

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

SETTING = "attention_groups"  # of --additional-config. True overrules what the machine suggests.
_OVERRULE = f"""pass --additional-config '{{"{SETTING}": true}}'"""

logger = init_logger("vllm.torch_tpu_bridge")


def take_attention_groups(config: "VllmConfig") -> int:
    """How many attention groups the flags ask for. If there are several, vLLM is left with one data-parallel rank."""
    parallel = config.parallel_config
    wanted = additional_config(config).get(SETTING)
    if not isinstance(wanted, bool | None):
        raise InputError(
            f"{SETTING} is {wanted!r}, but it must be true or false. --data-parallel-size gives their number."
        )
    groups = parallel.data_parallel_size
    if groups == 1 or not (parallel.enable_expert_parallel or wanted):
        return 1
    if wanted is False:
        reason: str | None = f"{SETTING} is false, as it is with --headless"
    else:
        reason = _flag_against(config) or (None if wanted else _machine_against(config))
    if reason and wanted:
        raise InputError(f"There can be no attention groups, since {reason}.")
    if reason:
        logger.info("The %d data-parallel ranks are replicas, each with all the experts, since %s.", groups, reason)
        return 1
    logger.info("The %d data-parallel ranks are attention groups of one engine, and share the experts.", groups)
    logger.info("--max-num-seqs (%d) counts the requests of all the groups.", config.scheduler_config.max_num_seqs)
    parallel.data_parallel_size = 1
    parallel.data_parallel_size_local = 1
    parallel.elastic_ep_max_dp_size = 1
    return groups


def keep_replicas(arguments: "EngineArgs") -> None:
    """Have the arguments stand for replicas, unless they say otherwise."""
    arguments.additional_config = {SETTING: False} | arguments.additional_config


def _flag_against(config: "VllmConfig") -> str | None:
    """Why the other flags rule attention groups out, if they do."""
    parallel = config.parallel_config
    has_all_ranks = parallel.data_parallel_size_local == parallel.data_parallel_size and envs.VLLM_DP_SIZE == 1
    reasons = {
        "--enable-expert-parallel is not set": not parallel.enable_expert_parallel,
        "they are started or balanced from outside this server": parallel.local_engines_only or not has_all_ranks,
        "--enable-elastic-ep changes their number": parallel.enable_elastic_ep,
        "--kv-offloading-size cannot move a page between groups": config.cache_config.kv_offloading_size is not None,
        "--scheduling-policy priority would preempt in the wrong group": config.scheduler_config.policy == "priority",
        "--scheduler-cls may keep its own KV cache manager": config.scheduler_config.scheduler_cls is not None,
    }
    return next(filter(reasons.get, reasons), None)


def _machine_against(config: "VllmConfig") -> str | None:
    """Why one mesh may not be able to have all the ranks' devices, where a mesh for each rank could."""
    parallel = config.parallel_config
    here = machine.Machine.here()
    devices = parallel.data_parallel_size * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if parallel.use_ray:
        return _ray_against(config, here, devices)
    if here.expects_tpu and (ids := parallel.assigned_physical_gpu_ids):
        chips = len({each // here.devices_per_chip for each in ids})
        return None if here.can_claim(chips) else f"one process cannot take the {chips} chips of --device-ids"
    if not machine.expects_tpu(False) and devices > (here.cpu_devices or 1):
        return f"JAX_NUM_CPU_DEVICES is less than their {devices} devices"
    return None


def _ray_against(config: "VllmConfig", here: machine.Machine, devices: int) -> str | None:
    """A mesh has some of one host's devices, or all of a slice's. Other slices are taken to be like this one."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if here.simulates:
        per_host = here.cpu_devices or 1
        fills_hosts = devices % per_host == 0
    elif here.expects_tpu:
        per_host = here.tpu_devices
        fills_hosts = devices == per_host * here.hosts
    else:
        return f"this host has no TPU by which to know a slice's size. If one has all {devices} devices, {_OVERRULE}"
    if devices <= per_host:
        return None
    if not fills_hosts:
        return f"their {devices} devices are neither one host's nor one slice's"
    replica_fits_host = devices // config.parallel_config.data_parallel_size <= per_host
    if replica_fits_host and config.model_config.hf_config.model_type not in CONFIG_MAPPING_NAMES:
        return f"vLLM's class cannot span hosts, and Transformers has none. If the checkpoint has its own, {_OVERRULE}"
    return None
