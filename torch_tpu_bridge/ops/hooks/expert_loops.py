"""Turns a model's own Python loop over its MoE experts into grouped matmuls.

Such code finds each expert's tokens by `nonzero` of a one-hot mask, or by sorting the router's choices and splitting
them by `tolist`. The lengths depend on the router, but over all experts there is always one row for each token and
choice. So here the rows stay in that order, as a `Selection`, and the indices that would have moved them are symbols.
Only what treats each row alone is traced. Any other use of a symbol or of the rows is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...blame import delegates
from ...errors import UnsupportedError
from ..selection import Selection
from ..tensor import Storage, TracedTensor, on_host, value_of
from .experts import Projection

_REFUSAL = "Its loop over the experts does more than take each token through those that were chosen for it"
_ONE_HOT_AXES = "token", "choice", "expert"


@contextmanager
def grouped_expert_loops() -> Iterator[None]:
    """Within this, loops over experts are traced as grouped matmuls."""
    with _ExpertLoopMode() as mode:
        yield
    if mode.loop:  # the model broke out of it
        _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(_REFUSAL)


@dataclass(frozen=True, eq=False)
class _Routing:
    """A router's choices, `[tokens, top_k]`. The rest is for a loop: the storages that its body reads and adds to."""

    experts: Tensor
    is_loop: bool = False
    read: list[Storage] = field(default_factory=list)
    written: list[Storage] = field(default_factory=list)

    def rows(self, padded: Tensor) -> Selection:
        return Selection.of(padded, _REFUSAL, routing=self)

    def project(self, x: Tensor, weight: Tensor, transposed: bool) -> Selection:
        """Multiply each row by its expert's matrix."""
        if x.ndim != 2 or weight.ndim != 3 or x.dtype != weight.dtype:
            _refuse()
        projection = Projection(weight, transposed=transposed)
        return self.rows(projection(x.unflatten(0, self.experts.shape), self.experts).flatten(0, 1))


@dataclass(frozen=True, eq=False)
class _Fact:
    """What an ordinary tensor is known to hold. `source` is the router's choices, or for a slice the whole weight."""

    kind: Literal["choices", "flat choices", "mask", "counts", "is hit", "slice"]
    source: Tensor
    axes: tuple[str, ...] = ()  # of a mask
    number: int = 0  # of a slice


class _Symbol:
    """A stand-in for a value whose shape depends on the router. A use that is not defined for it is refused."""

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __index__ = __int__ = __eq__ = _refuse
    __torch_function__ = classmethod(_refuse)
    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class _HitExperts(_Symbol):
    """The experts that have tokens. A loop over them runs once, for all at a time."""

    mode: "_ExpertLoopMode"
    experts: Tensor

    def __iter__(self) -> Iterator["_Expert"]:  # type: ignore[override]
        if self.mode.loop:
            _refuse()
        loop = _Routing(self.experts, is_loop=True)
        self.mode.loop = loop
        yield _Expert(loop, is_scalar=False)
        if {*map(id, loop.read)} & {*map(id, loop.written)}:  # a round would depend on those before it
            _refuse()
        self.mode.loop = None


@dataclass(frozen=True, eq=False)
class _Expert(_Symbol):
    """The number of each row's expert. `nonzero` gives it as a vector of one."""

    routing: _Routing
    is_scalar: bool

    def __getitem__(self, index: Any) -> "_Expert":  # type: ignore[override]
        return _Expert(self.routing, True) if type(index) is int and index == 0 and not self.is_scalar else _refuse()


@dataclass(frozen=True, eq=False)
class _ExpertMask(_Symbol):
    """Which tokens and choices are an expert's."""

    routing: _Routing
    axes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _ExpertMatrix(_Symbol):
    """The matrix of each row's expert. It is `flipped` if it has been transposed."""

    routing: _Routing
    weight: Tensor
    flipped: bool = False

    @property
    def T(self) -> "_ExpertMatrix":
        return replace(self, flipped=not self.flipped)


@dataclass(frozen=True, eq=False)
class _Index(_Symbol):
    """Each row's "token", its "choice", or its "pair", which is its place among the flattened choices."""

    routing: _Routing
    kind: str

    def div(self, divisor: Any, rounding_mode: str | None = None) -> "_Index":
        is_top_k = type(divisor) is int and divisor == self.routing.experts.shape[1]
        return _Index(self.routing, "token") if self.kind == "pair" and is_top_k and rounding_mode else _refuse()

    def __floordiv__(self, divisor: Any) -> "_Index":
        return self.div(divisor, "floor")


@dataclass(frozen=True, eq=False)
class _Sizes(_Symbol):
    """How many rows each of `count` experts has."""

    experts: Tensor
    count: int


@dataclass(frozen=True, eq=False)
class _Group(_Symbol):
    """The sorted rows of expert `number` among `count`, after a linear layer if there is a stacked `weight`."""

    rows: Selection
    number: int
    count: int
    weight: Tensor | None = None


class _ExpertLoopMode(TorchFunctionMode):
    """The function mode that follows a router's choices to where a model loops over them.

    Each handler is named for a PyTorch function, and returns `NotImplemented` for a call that is none of its business.
    """

    def __init__(self) -> None:
        super().__init__()
        self.loop: _Routing | None = None
        # By a tensor's id. It is kept so that the id stays its own, and its storage's value to show a later write.
        self._facts: dict[int, tuple[TracedTensor, Any, _Fact]] = {}

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if self.loop and name not in ("index_add_", "__get__"):  # an attribute is metadata, or a view
            self.loop.read.extend(x.shared for x in tree_leaves((args, kwargs)) if isinstance(x, TracedTensor))
        handler: Callable[..., Any] | None = getattr(self, f"_on_{name.strip('_')}", None)
        result = handler(function, args, kwargs) if handler and args else NotImplemented
        if result is not NotImplemented:
            return result
        before = args[0].shared.array if self.loop and args and isinstance(args[0], TracedTensor) else None
        result = function(*args, **kwargs)
        if self.loop and not _is_once_for_each_row(args, before, result):
            _refuse()
        if name in _DEDUCTIONS and args and type(args[0]) is TracedTensor:
            self._note(name, args, kwargs, result)
        return result

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        subject = result[1] if name == "topk" else result
        if type(subject) is TracedTensor and (fact := _DEDUCTIONS[name](self._fact, args, kwargs, subject)):
            self._facts[id(subject)] = subject, subject.shared.array, fact

    def _fact(self, x: Any, *kinds: str) -> _Fact | None:
        """What is known of `x`, if that is of one of these kinds and `x` has not been written to since."""
        if id(x) not in self._facts:
            return None
        tensor, array, fact = self._facts[id(x)]
        return fact if fact.kind in kinds and tensor.shared.array is array else None

    def _on_nonzero(self, function: Any, args: Any, kwargs: Any) -> Any:
        fact = self._fact(args[0], "is hit")
        return _HitExperts(self, fact.source) if fact and not kwargs else NotImplemented

    def _on_where(self, function: Any, args: Any, kwargs: Any) -> Any:
        mask = args[0]
        if isinstance(mask, _ExpertMask) and len(args) == 1:
            return tuple(_Index(mask.routing, axis) for axis in mask.axes)
        return NotImplemented

    def _on_sort(self, function: Any, args: Any, kwargs: Any) -> Any:
        fact = self._fact(args[0], "flat choices")
        if not fact or len(args) > 2 or kwargs.get("descending"):
            return NotImplemented
        return _Symbol(), _Index(_Routing(fact.source), "pair")

    def _on_tolist(self, function: Any, args: Any, kwargs: Any) -> Any:
        fact = self._fact(args[0], "counts")
        return _Sizes(fact.source, len(args[0])) if fact else NotImplemented

    def _on_getitem(self, function: Any, args: Any, kwargs: Any) -> Any:
        x, index = args
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if routing := _routing_of(x):
            keeps_rows = isinstance(first, slice) and first == slice(None)
            is_basic = all(part is None or isinstance(part, int | slice) for part in rest)
            return routing.rows(x.rows[index]) if keeps_rows and is_basic else _refuse()
        if isinstance(first, _Index):
            return _gather(x, first, rest)
        if not isinstance(first, _Expert):
            return NotImplemented
        if rest or not first.is_scalar:
            _refuse()
        mask = self._fact(x, "mask")
        if not mask:
            return _ExpertMatrix(first.routing, x)
        if mask.axes[0] != "expert" or not _same(mask.source, first.routing.experts):
            _refuse()
        return _ExpertMask(first.routing, mask.axes[1:])

    def _on_view(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not (routing := _routing_of(args[0])):
            return NotImplemented
        rows = args[0].rows
        return routing.rows(rows) if tree_leaves(args[1:]) == [-1, *rows.shape[1:]] else _refuse()

    def _on_chunk(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not (routing := _routing_of(args[0])):
            return NotImplemented
        rows = args[0].rows
        if _argument(args, kwargs, 2, "dim", 0) % rows.ndim == 0:
            _refuse()
        return tuple(map(routing.rows, function(rows, *args[1:], **kwargs)))

    def _on_split(self, function: Any, args: Any, kwargs: Any) -> Any:
        if len(args) < 2 or not isinstance(sizes := args[1], _Sizes):
            return NotImplemented
        routing = _routing_of(args[0])
        if (
            self.loop
            or not routing
            or not _same(sizes.experts, routing.experts)
            or _argument(args, kwargs, 2, "dim", 0)
        ):
            _refuse()
        return tuple(_Group(args[0], number, sizes.count) for number in range(sizes.count))

    def _on_matmul(self, function: Any, args: Any, kwargs: Any) -> Any:
        if len(args) < 2 or not isinstance(matrix := args[1], _ExpertMatrix):
            return NotImplemented
        if _routing_of(args[0]) is not matrix.routing:
            _refuse()
        return matrix.routing.project(args[0].rows, matrix.weight, transposed=not matrix.flipped)

    def _on_linear(self, function: Any, args: Any, kwargs: Any) -> Any:
        if len(args) < 2 or _argument(args, kwargs, 2, "bias") is not None:
            return NotImplemented
        x, weight = args[:2]
        if isinstance(weight, _ExpertMatrix):
            return self._on_matmul(function, (x, weight.T), {})
        if not isinstance(x, _Group):
            return NotImplemented
        part = self._fact(weight, "slice")
        is_its_own = part and part.number == x.number and x.weight is None
        return replace(x, weight=part.source) if part and is_its_own else _refuse()

    def _on_cat(self, function: Any, args: Any, kwargs: Any) -> Any:
        groups = args[0]
        if not any(isinstance(group, _Group) for group in groups):
            return NotImplemented
        first = groups[0]
        alike = all(
            isinstance(each, _Group) and each.rows is first.rows and each.weight is first.weight for each in groups
        )
        in_order = alike and [group.number for group in groups] == list(range(first.count))
        if not in_order or first.weight is None or _argument(args, kwargs, 1, "dim", 0):
            _refuse()
        return first.rows.routing.project(first.rows.rows, first.weight, transposed=False)

    def _on_index_add(self, function: Any, args: Any, kwargs: Any) -> Any:
        if len(args) != 4 or not isinstance(index := args[2], _Index):
            return NotImplemented
        target, dim, _, source = args
        if kwargs or dim != 0 or index.kind == "choice" or _routing_of(source) is not index.routing:
            _refuse()
        if self.loop is not (index.routing if index.routing.is_loop else None):
            _refuse()
        rows = source.rows
        total = rows.unflatten(0, index.routing.experts.shape).sum(1) if index.kind == "token" else rows
        if total.shape != target.shape or total.dtype != target.dtype:
            _refuse()
        if not function.__name__.endswith("_"):
            return _refuse() if self.loop else target + total
        index.routing.written.append(target.shared)
        return target.add_(total)


def _routing_of(x: Any) -> Any:
    return x.routing if isinstance(x, Selection) else None


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _same(one: Tensor, other: Tensor) -> bool:
    return value_of(one) is value_of(other)


def _is_once_for_each_row(args: Any, before: Any, result: Any) -> bool:
    """Whether a call in a loop's body means the same however many rounds there are: it gives rows, or only a view."""
    plain = [x for x in tree_leaves(result) if isinstance(x, Tensor) and not _routing_of(x)]
    if before is None:
        return not plain
    return args[0].shared.array is before and all(getattr(x, "shared", None) is args[0].shared for x in plain)


def _gather(x: Tensor, index: _Index, rest: list[Any]) -> Selection:
    """`x[index, *rest]`."""
    routing = index.routing
    tokens, top_k = routing.experts.shape
    by_choice = rest and isinstance(rest[0], _Index) and rest[0].kind == "choice" and rest[0].routing is routing
    if index.kind == "token" and by_choice and x.shape[:2] == (tokens, top_k):
        rows = x.flatten(0, 1)
        rest = rest[1:]
    elif index.kind == "token" and len(x) == tokens:
        rows = x[:, None].expand(tokens, top_k, *x.shape[1:]).flatten(0, 1)
    elif index.kind == "pair" and len(x) == tokens * top_k:
        rows = x
    else:
        _refuse()
    if any(part is not None for part in rest):
        _refuse()
    return routing.rows(rows[:, *rest].clone())


# Each deduction takes a way to look facts up, a call's arguments and its result, and says what the result holds.
type _Known = Callable[..., _Fact | None]


def _after_topk(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    by_token = result.ndim == 2 and _argument(args, kwargs, 2, "dim", -1) in (1, -1)
    return _Fact("choices", result.clone()) if by_token else None


def _after_flatten(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    fact = known(args[0], "choices")
    return _Fact("flat choices", fact.source) if fact and result.ndim == 1 else None


def _after_one_hot(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    return _Fact("mask", args[0].clone(), _ONE_HOT_AXES) if args[0].ndim == 2 else None


def _after_scatter(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    """Ones at a token's choices. A top-k has none twice, so they count as a one-hot mask's do."""
    fact = known(args[2], "choices") if len(args) == 4 and not kwargs else None
    if not fact or args[1] not in (1, -1) or isinstance(args[3], Tensor) or args[3] != 1:
        return None
    base = on_host(args[0])
    return _Fact("mask", fact.source, ("token", "expert")) if base is not None and not value_of(base).any() else None


def _after_long(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    return known(args[0], "mask")


def _after_permute(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    fact = known(args[0], "mask")
    return fact and replace(fact, axes=tuple(fact.axes[axis] for axis in tree_leaves((args[1:], kwargs))))


def _after_sum(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    fact = known(args[0], "mask")
    if not fact or result.ndim != 1:
        return None
    summed = [fact.axes[axis] for axis in tree_leaves(_argument(args, kwargs, 1, "dim"))]
    return None if "expert" in summed else _Fact("counts", fact.source)


def _after_greater(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    fact = known(args[0], "counts")
    other = _argument(args, kwargs, 1, "other")
    return _Fact("is hit", fact.source) if fact and type(other) is int and other == 0 else None


def _after_getitem(known: _Known, args: Any, kwargs: Any, result: Tensor) -> _Fact | None:
    return _Fact("slice", args[0], number=args[1]) if type(args[1]) is int and args[0].ndim == 3 else None


_DEDUCTIONS = {
    "topk": _after_topk,
    "flatten": _after_flatten,
    "one_hot": _after_one_hot,
    "scatter": _after_scatter,
    "long": _after_long,
    "permute": _after_permute,
    "sum": _after_sum,
    "greater": _after_greater,
    "gt": _after_greater,
    "__getitem__": _after_getitem,
}
