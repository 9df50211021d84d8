"""Estimates a program's temporaries with no compiler: the most bytes that are live at once on one device.

It models what XLA does to save memory: fusion, updates in place, and a depth-first schedule. It knows nothing of
padding to tiles, of copies that change a layout, or of arrays that a TPU keeps in VMEM.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import jax
from jax.extend import core

from ..kernels.arrays import stored_transposed

# Primitives whose one jaxpr is inlined.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "shard_map"}
# Those that only index their operands or make constants. XLA repeats one in each fusion that reads it.
_VIEWS = {
    *("broadcast_in_dim", "dynamic_slice", "iota", "reshape", "rev", "sharding_constraint", "slice", "split"),
    *("squeeze", "transpose", "unstack"),
}
_LOOPS = {"scan", "while"}
_COLLECTIVES = {"all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter"}
# Those whose operands and results are all in memory.
_UNFUSED = {"cond", "pallas_call", "sort", "top_k", *_LOOPS, *_COLLECTIVES}
# By a prefix of their names, those that take their operands fused, and whose results are in memory.
_FUSION_ROOTS = "arg", "conv_general", "cum", "dot_general", "dynamic_update_slice", "gather", "reduce_", "scatter"


@dataclass(eq=False)
class _Buffer:
    """An array of the program, with the operation that makes it. An argument has none.

    Attributes:
        size: Its bytes on one device.
        shards: Into how many parts XLA is taken to partition it.
        home: The operand whose memory it takes over.
        scratch: The temporaries of its operation's own jaxprs.
    """

    size: int
    shards: int = 1
    operation: str = ""
    operands: Sequence["_Buffer"] = field(default=(), repr=False)
    home: "_Buffer | None" = field(default=None, repr=False)
    scratch: int = 0


def temporary_bytes(jaxpr: core.Jaxpr, args: Any) -> int:
    """The estimate for a traced function. `args` are its arguments with their shardings, the static ones first."""
    arrays = jax.tree.leaves(args)[-len(jaxpr.invars) :]
    return _peak(jaxpr, [_shards(array) for array in arrays], count_results=False)


def _shards(array: Any) -> int:
    sharding = getattr(array, "sharding", None)
    return math.prod(array.shape) // max(math.prod(sharding.shard_shape(array.shape)), 1) if sharding else 1


def _size(variable: Any, shards: int = 1) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * jax.dtypes.itemsize_bits(aval.dtype) // 8 // max(shards, 1)


def _peak(jaxpr: core.Jaxpr, shards: Sequence[int], count_results: bool) -> int:
    """The most bytes that are live at once, the arguments aside."""
    arguments = [_Buffer(0, each) for each in shards]
    results = _flatten(jaxpr, arguments)
    schedule = _depth_first(results)
    stored = _stored(schedule, results)

    # A fused array keeps its operands alive, and one that is updated in place stays in its first memory.
    held: dict[_Buffer, set[_Buffer]] = {}
    last_use: dict[_Buffer, int] = {}
    for time, buffer in enumerate(schedule):
        read = {memory for operand in buffer.operands for memory in held[operand]}
        if buffer.operation and buffer not in stored:
            held[buffer] = read
            continue
        held[buffer] = held[buffer.home] if buffer.home else {buffer}
        last_use |= dict.fromkeys(read | held[buffer], time)
    returned = {memory for result in results for memory in held[result]}
    last_use |= dict.fromkeys(returned, len(schedule))

    freed = defaultdict[int, int](int)
    live = peak = 0
    for time, buffer in enumerate(schedule):
        if buffer in last_use and (count_results or buffer not in returned):
            live += buffer.size
            freed[last_use[buffer]] += buffer.size
        peak = max(peak, live + buffer.scratch)
        live -= freed[time]
    return peak


def _flatten(jaxpr: core.Jaxpr, arguments: Sequence[_Buffer], per_device: bool = False) -> list[_Buffer]:
    """The results of `jaxpr`, as a graph of buffers with calls inlined. Under `shard_map` it is `per_device`."""
    buffers = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Iterable[Any]) -> list[_Buffer]:
        return [_Buffer(0) if isinstance(atom, core.Literal) else buffers.get(atom, _Buffer(0)) for atom in atoms]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = read(equation.invars)
        if name in _CALLS:
            inner = next(core.jaxprs_in_params(equation.params))
            results = _flatten(inner, operands, per_device or name == "shard_map")
        else:
            results = _apply(equation, operands, [1 if per_device else operand.shards for operand in operands])
        buffers.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, operands: list[_Buffer], shards: list[int]) -> list[_Buffer]:
    """The buffers of an equation's results. Each is taken to be partitioned as its largest operand is."""
    name = "reshape" if _is_free_transpose(equation) else equation.primitive.name
    sizes = [_size(variable) for variable in equation.invars]
    if name == "broadcast_in_dim" and sizes == [_size(equation.outvars[0])]:
        name = "reshape"  # it only adds axes of length 1
    parts = min((each for each, size in zip(shards, sizes, strict=True) if size == max(sizes)), default=1)
    if name == "dot_general" and not equation.params["dimension_numbers"][1][0]:
        parts = 1  # a matmul by a weight may be row-parallel, and its result then replicated

    scratch = 0
    if name in _LOOPS or name == "cond":
        inner = max(core.jaxprs_in_params(equation.params), key=lambda jaxpr: len(jaxpr.eqns))
        scratch = _peak(inner, shards[len(shards) - len(inner.invars) :], count_results=True)

    homes = _updated_in_place(equation)
    results = []
    for index, variable in enumerate(equation.outvars):
        if index in homes:
            home = operands[homes[index]]
            results.append(_Buffer(home.size, home.shards, name, operands, home, scratch))
        else:
            results.append(_Buffer(_size(variable, parts), parts, name, operands, None, scratch))
    return results


def _is_free_transpose(equation: core.JaxprEqn) -> bool:
    """Whether it swaps the last two axes of an array that a TPU stores with those swapped, as it may experts."""
    if equation.primitive.name != "transpose" or len(equation.params["permutation"]) < 2:
        return False
    *stack, rows, columns = equation.params["permutation"]
    shape = cast(Any, equation.invars[0].aval).shape
    return [*stack, columns, rows] == list(range(len(shape))) and stored_transposed(*shape[-2:])


def _updated_in_place(equation: core.JaxprEqn) -> dict[int, int]:
    """For each result that takes over an operand's memory, that operand. Both go by their indices."""
    name = equation.primitive.name
    params = equation.params
    if name.startswith(("scatter", "dynamic_update_slice")):
        return {0: 0}
    if name == "pallas_call":
        skipped = params["grid_mapping"].num_dynamic_grid_bounds
        return {result: skipped + operand for operand, result in params["input_output_aliases"]}
    if name == "while":
        return dict(enumerate(range(params["cond_nconsts"] + params["body_nconsts"], len(equation.invars))))
    if name == "scan":
        _, carried, _ = params["ft_in"].update(range(len(equation.invars))).unpack()
        return dict(enumerate(carried))
    return {}


def _depth_first(results: Sequence[_Buffer]) -> list[_Buffer]:
    """The buffers that `results` need, each one just before its first reader. Longer chains of operands go first."""
    depths: dict[_Buffer, int] = {}
    for buffer in _post_order(results, lambda _: 0):
        depths[buffer] = 1 + max((depths[operand] for operand in buffer.operands), default=0)
    return _post_order(results, depths.__getitem__)


def _post_order(results: Sequence[_Buffer], priority: Callable[[_Buffer], int]) -> list[_Buffer]:
    order = []
    seen = set()
    stack = [(result, False) for result in sorted(results, key=priority)]
    while stack:
        buffer, is_ready = stack.pop()
        if is_ready:
            order.append(buffer)
        elif buffer not in seen:
            seen.add(buffer)
            stack.append((buffer, True))
            stack += [(operand, False) for operand in sorted(buffer.operands, key=priority)]
    return order


def _stored(schedule: Sequence[_Buffer], results: Sequence[_Buffer]) -> set[_Buffer]:
    """The buffers that are in memory. The rest are computed within the fusion that reads them."""
    stored = set()
    fusions = defaultdict[_Buffer, set[_Buffer]](set)  # of each buffer, the stored ones that read it
    pinned = set(results)
    for buffer in reversed(schedule):
        name = buffer.operation
        is_root = name in _UNFUSED or name.startswith(_FUSION_ROOTS)
        is_shared = len(fusions[buffer]) > 1 and name not in _VIEWS and not _widens(buffer)
        if buffer in pinned and name in ("reshape", "squeeze", "sharding_constraint"):
            pinned.add(buffer.operands[0])  # the same bytes under another shape
        elif is_root or is_shared or buffer in pinned:
            stored.add(buffer)
        for operand in buffer.operands:
            fusions[operand] |= {buffer} if buffer in stored else fusions[buffer]
        if name in _UNFUSED:
            pinned.update(buffer.operands)
        elif buffer.home:
            pinned.add(buffer.home)
    return stored


def _widens(buffer: _Buffer) -> bool:
    """Whether it is a cast to a wider type, which is cheaper to repeat than to store."""
    return buffer.operation == "convert_element_type" and buffer.size >= buffer.operands[0].size
