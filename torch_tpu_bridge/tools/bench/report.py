"""The report to paste into a bug, in Markdown. Whatever text comes from outside is redacted as it enters."""

import os
import platform
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from ...errors import InputError
from ...table import in_units
from .records import BenchSettings, Hardware, Outcome, Status
from .redaction import private_words, redact

_PACKAGES = "torch-tpu-bridge", "jax", "jaxlib", "libtpu", "numpy", "torch", "torchax", "transformers", "vllm"
# The only environment variables that are shown.
_VARIABLES = (
    "JAX_NUM_CPU_DEVICES",
    "JAX_PLATFORMS",
    "LIBTPU_INIT_ARGS",
    "MODEL_IMPL_TYPE",
    "TPU_ACCELERATOR_TYPE",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_TOPOLOGY",
    "TPU_VISIBLE_CHIPS",
    "XLA_FLAGS",
)
_FLAGS = "sequences", "context", "prompt_tokens", "new_tokens", "tensor_parallel", "load_format"
_NO_TPU = "This is not a TPU: Pallas is interpreted, and no result or speed here says anything of one."
# GitHub takes 65,536 characters in an issue.
_LINE_CHARACTERS = 300
_LOG_LINES = 24
_ALL_LOG_CHARACTERS = 30_000


class BenchReport:
    """The outcomes so far. The file is written again at each, so it is there however the command ends."""

    def __init__(self, settings: BenchSettings, path: Path) -> None:
        self.interrupted = False
        self._settings = settings
        self._path = path
        self._private = private_words(settings.environment, [settings.model or ""])
        self._versions = {"Python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
        self._hardware: Hardware | None = None
        self._outcomes: dict[str, Outcome] = {}

    @property
    def has_failures(self) -> bool:
        return any(outcome.status.is_failure for outcome in self._outcomes.values())

    def expect(self, names: Iterable[str]) -> None:
        """List the checks that are to come."""
        self._outcomes = dict.fromkeys(names, Outcome(Status.NOT_RUN, ""))

    def found(self, hardware: Hardware) -> str:
        """Record the hardware, and return a line about it."""
        self._hardware = hardware._replace(warnings=tuple(map(self._one_line, hardware.warnings)))
        self.write()
        return self._headline()

    def add(self, name: str, outcome: Outcome) -> str:
        """Record an outcome, and return a line about it."""
        detail = self._one_line(outcome.detail)
        self._outcomes[name] = Outcome(outcome.status, detail, _excerpt(redact(outcome.log, self._private)))
        self.write()
        return f"{outcome.status:<16}  {name}: {detail}"

    def summary(self) -> str:
        counts = Counter(outcome.status for outcome in self._outcomes.values())
        tally = ", ".join(f"{status}: {counts[status]}" for status in Status if counts[status])
        return f"{'Interrupted. ' * self.interrupted}Of {counts.total()} check(s), {tally or 'none ran'}."

    def write(self) -> None:
        try:
            self._path.write_text(self._text(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{self._path} cannot be written: {error.strerror}. Name another with --report.") from None

    def _text(self) -> str:
        rows = [(name, outcome.status, outcome.detail) for name, outcome in self._outcomes.items()]
        parts = [
            "## torch-tpu-bridge bench",
            self._headline(),
            self.summary(),
            _table(("Check", "Result", "Detail"), rows),
            _table(("Setup", ""), self._setup().items()),
            *self._logs(),
        ]
        return "\n\n".join(parts) + "\n"

    def _headline(self) -> str:
        hardware = self._hardware
        if not hardware:
            return "JAX did not start."
        devices = f"{hardware.devices} x {hardware.kind}"
        if hardware.memory:
            devices += f" with {in_units(hardware.memory)} each"
        caveats = [] if hardware.is_tpu else [_NO_TPU]
        return " ".join([f"Measured on {devices}, on {hardware.hosts} host(s).", *caveats, *hardware.warnings])

    def _setup(self) -> Mapping[str, str]:
        settings = self._settings
        flags = [f"--{name.replace('_', '-')}={value}" for name in _FLAGS if (value := getattr(settings, name))]
        shown = [name for name in _VARIABLES if name in settings.environment]
        return {
            **self._versions,
            "Host": f"{platform.system()} on {platform.machine()}, {os.cpu_count()} CPU(s)",
            "Arguments": " ".join(["MODEL"] * bool(settings.model) + flags),
            **{name: redact(settings.environment[name], self._private) for name in shown},
        }

    def _logs(self) -> Iterable[str]:
        room = _ALL_LOG_CHARACTERS
        for name, outcome in self._outcomes.items():
            if outcome.log and len(outcome.log) <= room:
                room -= len(outcome.log)
                yield f"<details><summary>{name}</summary>\n\n````\n{outcome.log}\n````\n\n</details>"

    def _one_line(self, text: str) -> str:
        return _shortened(" ".join(redact(text, self._private).split()))


def _version(name: str) -> str:
    return next((each.version for each in metadata.distributions(name=name)), "not installed")


def _shortened(line: str) -> str:
    return line if len(line) <= _LINE_CHARACTERS else f"{line[:_LINE_CHARACTERS]}..."


def _excerpt(log: str) -> str:
    """The first and last lines. A native crash gives its cause before its stack, and Python gives it after."""
    lines = [_shortened(line) for line in log.splitlines() if line.strip(" ^~")]
    if len(lines) > _LOG_LINES:
        lines = [*lines[: _LOG_LINES // 2], "...", *lines[-_LOG_LINES // 2 :]]
    return "\n".join(lines)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = (cell.replace("|", r"\|").replace("<", r"\<") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])
