"""Reads a kernel's MLIR, as Mosaic's layout passes leave it, as a tree of loops and branches."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

# In MLIR's generic form an operation is one line, and its regions follow between `({`, `}, {` and `})`.
_OPERATION = re.compile(r'(?:(?P<result>%\w+)(?::\d+)? = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)')
_INTEGER = re.compile(r"value = (-?\d+) : i32")


@dataclass
class Operation:
    """An operation, with a list of operations for each of its regions. `trips` is None for a loop of dynamic length."""

    name: str
    trips: int | None = 1
    regions: list[list["Operation"]] = field(default_factory=list)

    def walk(self) -> Iterator["Operation"]:
        yield self
        for region in self.regions:
            for operation in region:
                yield from operation.walk()

    @property
    def size(self) -> int:
        """How many operations the compiler is handed."""
        return sum(1 for _ in self.walk())

    def has(self, name: str) -> bool:
        return any(operation.name == name for operation in self.walk())

    def loops_with(self, *names: str) -> list["Operation"]:
        """The loops of dynamic length that hold all these operations, outer before inner."""
        return [loop for loop in self.walk() if loop.trips is None and all(map(loop.has, names))]

    def trip(self) -> Counter[str]:
        """What runs in one trip. A branch goes its longer way, and an inner loop of dynamic length is not entered."""
        regions = [_executed(region) for region in self.regions]
        return max(regions, key=Counter.total) if self.name == "scf.if" else sum(regions, Counter())


def _executed(region: list[Operation]) -> Counter[str]:
    counts = Counter(operation.name for operation in region)
    for operation in region:
        if operation.regions and operation.trips:
            counts.update({name: count * operation.trips for name, count in operation.trip().items()})
    return counts


def read(text: str) -> Operation:
    """The module that `text` holds in generic form."""
    root = Operation("", regions=[[]])
    parents = [root]
    integers: dict[str, int] = {}
    for line in map(str.strip, text.splitlines()):
        if line.startswith("}, {"):
            parents[-1].regions.append([])
        elif line.startswith("})"):
            parents.pop()
        elif match := _OPERATION.match(line):
            operation = Operation(match["name"], _trips(match["name"], match["operands"], integers))
            parents[-1].regions[-1].append(operation)
            if operation.name == "arith.constant" and (integer := _INTEGER.search(line)):
                integers[match["result"]] = int(integer[1])
            else:
                integers.pop(match["result"], None)  # names are used again in each function
            if line.endswith("({"):
                operation.regions.append([])
                parents.append(operation)
    ((module,),) = root.regions
    return module


def _trips(name: str, operands: str, integers: dict[str, int]) -> int | None:
    if name != "scf.for":
        return None if name == "scf.while" else 1
    bounds = [integers.get(operand) for operand in operands.split(", ")[:3]]
    return None if None in bounds else len(range(*bounds))
