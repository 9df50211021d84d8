"""The options that XLA compiles with. A flag of the same name in the user's environment overrides each."""

import os
import warnings
from collections.abc import Callable, Mapping

import jax

TPU_OPTIONS = {
    # On a SparseCore, the all-reduce after an embedding lookup has given sglang-torchtpu wrong values.
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "false",
    # There, all-gathers have given it wrong tokens too, and have deadlocked tpu-inference's sampler on 7x.
    "xla_tpu_enable_sparse_core_collective_offload_all_gather": "false",
    "xla_tpu_enable_sparse_core_collective_offload_2d_all_gather": "false",
    "xla_tpu_enable_sparse_core_collective_offload_3d_all_gather": "false",
    # Offloaded gathers slowed a decode step by 57% on 7x (jax#40553), and have given sglang-torchtpu wrong tokens.
    "xla_tpu_offload_gather_to_sparsecore": "false",
    "xla_tpu_offload_all_supported_gathers_to_sparsecore": "false",
    # From libtpu 0.0.44, this emitter has given wrong cumulative sums at lengths that are no multiple of 1,024.
    "xla_tpu_use_associative_scan_emitter": "false",
    # `import jax` sets this flag, but only on a TPU's host. A program that is compiled elsewhere must be the same.
    "xla_tpu_use_enhanced_launch_barrier": "true",
}
CPU_OPTIONS = {
    # By default all of a layer's slices of stacks are copied out first, and are out of the CPU's cache when read.
    # This order copies each just before its use, and gives the next the same memory.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # The matmuls use AVX-512 where there is any, so the loops between them may as well.
    "xla_cpu_prefer_vector_width": "512",
}
_HOST_FLAGS = "xla_cpu_", "xla_force_host_platform_"


def flags_in_force(platform: str) -> dict[str, str]:
    """Our options and the user's flags together, for the compile cache's key. Where each was set does not show."""
    flags = _our_options(platform) | _user_flags()
    ignored = _HOST_FLAGS if platform == "tpu" else ()
    return {name: value for name, value in sorted(flags.items()) if not name.startswith(ignored)}


def compiler_options(platform: str) -> dict[str, str]:
    """Those of our options that the user has not overridden."""
    overridden = _user_flags()
    return {name: value for name, value in _our_options(platform).items() if name not in overridden}


def with_known_options[T](compile_with: Callable[[dict[str, str]], T], options: Mapping[str, str]) -> T:
    """Compile with `options`, less any that this release of the compiler refuses."""
    options = dict(options)
    while True:
        try:
            return compile_with(options)
        except jax.errors.JaxRuntimeError as error:
            refused = [name for name in options if name in str(error)]
            if not (refused and str(error).startswith("INVALID_ARGUMENT")):
                raise
        for name in refused:
            warnings.warn(f"The installed compiler refuses the option {name}, so it is left out.", stacklevel=1)
            del options[name]


def _our_options(platform: str) -> dict[str, str]:
    return {"tpu": TPU_OPTIONS, "cpu": CPU_OPTIONS}.get(platform, {})


def _user_flags() -> dict[str, str]:
    """The XLA flags in the user's environment, by name.

    As in the flags' own parser, the last of a name counts, and `--name` and `--noname` are booleans.
    """
    flags: dict[str, str] = {}
    name = ""
    for word in f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split():
        if not word.startswith("-"):  # the value of `--name value`
            flags[name] = f"{flags.get(name)} {word}"
            continue
        name, _, value = word.lstrip("-").partition("=")
        if name.startswith("noxla_"):
            name = name.removeprefix("no")
            value = "false"
        flags[name] = value or "true"
    return flags
