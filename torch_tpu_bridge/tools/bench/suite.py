"""The list of checks, as the child process serves it."""

import warnings
from collections.abc import Callable
from functools import partial

import jax

from ...parallel.hosts import from_each
from ...parallel.joining import join
from ...parallel.mesh import make_mesh
from .kernels import FORMS, TOLERANCES, check_form
from .models import VARIANTS, Load, check_precompiled, check_variant
from .records import BenchSettings, Hardware, Outcome, Status
from .speeds import ModelSpeeds, decode_bandwidth

_PRECOMPILED = "precompiled cache"


class Suite:
    """Every check, by name. Only `find_hardware` and `run` start JAX."""

    def __init__(self, load: Load, settings: BenchSettings) -> None:
        self._settings = settings
        self._furthest = -1
        speeds = ModelSpeeds(load, settings)
        self.checks: dict[str, Callable[[Hardware], Outcome]] = {
            **{
                f"{name}, {dtype}": partial(check_form, form, dtype, settings)
                for name, form in FORMS.items()
                for dtype in TOLERANCES
            },
            **{name: partial(check_variant, load, variant, settings) for name, variant in VARIANTS.items()},
            "speed, decode kernel": partial(decode_bandwidth, settings),
            "speed, model": speeds.generation,
            "speed, layer loop against unrolled": speeds.loop_against_unrolled,
            _PRECOMPILED: partial(check_precompiled, load, settings),
        }

    def names(self) -> dict[str, bool]:
        """Each check's name, and whether it needs a process that has not started JAX."""
        return {name: name == _PRECOMPILED for name in self.checks}

    def fetch_model(self) -> None:
        """Find the user's model, so that a fault in its files does not wait for the other checks."""
        settings = self._settings
        if not settings.model:
            return
        from ...weights.checkpoint import Checkpoint
        from ...weights.source import Source

        source = Source.at(settings.model, None, settings.trust_remote_code)
        config = source.config()
        if settings.load_format != "dummy":
            Checkpoint(source, config)

    def find_hardware(self) -> Hardware:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            join()
            make_mesh(self._settings.tensor_parallel)  # JAX starts as it does for `load`
        device = jax.local_devices()[0]
        memory = (device.memory_stats() or {}).get("bytes_limit")
        notes = tuple(str(each.message) for each in caught if each.category is UserWarning)
        return Hardware(device.platform, device.device_kind, jax.device_count(), jax.process_count(), memory, notes)

    def run(self, name: str, hardware: Hardware) -> Outcome:
        if name == _PRECOMPILED:
            outcome = self.checks[name](hardware)
            self._require(hardware)
            return outcome
        self._require(hardware)
        index = list(self.checks).index(name)
        if index > self._furthest:  # after a crash, hosts may join again at different checks
            self._furthest = max(from_each(index))
        if index < self._furthest:
            return Outcome(Status.SKIPPED, "after a crash, another host has gone on to a later check")
        return self.checks[name](hardware)

    def _require(self, hardware: Hardware) -> None:
        """Raise unless this process has the `hardware` that the first one found.

        After a crash, a new process may not get the TPU. What it then finds on the CPU must not count.
        """
        found = self.find_hardware()
        if (found.kind, found.devices) != (hardware.kind, hardware.devices):
            raise RuntimeError(f"This process found {found.devices} x {found.kind}. {' '.join(found.warnings)}")
