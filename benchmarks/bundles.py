"""Reads the TPU compiler's dump of a kernel's instruction bundles as a tree of loops and branches."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# This is the last schedule that holds the empty bundles in which the core waits for a result.
PASS = "packed-bundles-post-ra"
_BUNDLE = re.compile(r"^ *(0x[0-9a-f]+|0) +(?:[A-Z]{2})?: *>* *\{", re.MULTILINE)
_BRANCH = re.compile(r"sbr\.rel .*?target bundleno = (\d+)")
_OPERATION = re.compile(r"= ([a-z][\w.]*)")


@dataclass
class Region:
    """A loop's body, or the bundles that a forward branch may skip."""

    start: int
    stop: int
    is_loop: bool = False
    children: list["Region"] = field(default_factory=list)
    operations: Counter[str] = field(default_factory=Counter)  # its own, without its children's

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def own(self) -> int:
        return self.size - sum(child.size for child in self.children)

    @property
    def loops(self) -> list["Region"]:
        """Those inside it, outer before inner."""
        return [region for region in self.walk() if region.is_loop and region is not self]

    def walk(self) -> Iterator["Region"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for region in self.walk() for name in region.operations)


def flags(folder: str) -> str:
    """For `LIBTPU_INIT_ARGS`."""
    return f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex={PASS}"


def find(folder: Path, kernel: str) -> Path:
    (path,) = folder.glob(f"*-{kernel}*[0-9]-{PASS}.txt")
    return path


def inner_loop(path: Path) -> Region:
    """The innermost loop that both fetches and multiplies."""
    return [loop for loop in read(path).loops if loop.has("dma.hbm_to_vmem") and loop.has("vmatmul")][-1]


def read(path: Path) -> Region:
    bundles = _BUNDLE.split(path.read_text())[2::2]
    branches = [(at, int(target)) for at, text in enumerate(bundles) for target in _BRANCH.findall(text)]
    # A branch takes effect some bundles late. A loop's exit is the first place after it that others jump to.
    targets = {target for _, target in branches}
    delay = min(target - at for at, _ in branches for target in targets if target > at)
    regions = [
        Region(target, at + delay, is_loop=True) if target <= at else Region(at + delay, target)
        for at, target in branches
    ]
    root = Region(0, len(bundles))
    owners = [root] * len(bundles)
    for region in sorted(regions, key=lambda region: (region.start, -region.stop, region.is_loop)):
        owners[region.start].children.append(region)
        owners[region.start : region.stop] = [region] * (region.stop - region.start)
    for owner, text in zip(owners, bundles, strict=True):
        owner.operations.update(_OPERATION.findall(text))
    return root
