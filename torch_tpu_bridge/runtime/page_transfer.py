"""Pages of the KV cache on their way from one server's devices to another's, through JAX's transfer server.

A page travels whole, with all its layers and heads, from one device to one device. So the two servers may shard their
caches differently, and may have different numbers of hosts. A group's pages take the mesh's devices in turn.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import transfer
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from ..compile_cache.jit import Call
from ..errors import InputError
from ..wrappers.base import CausalModel
from ..wrappers.cache_groups import CacheGroup

STAGING_BYTES = 2**28  # how much of each device's memory is for pages on their way
_LAUNCH_BYTES = 2**24  # a launch moves several pages for each device, if they are this small together
_MOST_ROUNDS = 8
_COPIES = 8  # that a transfer server makes at once, each of so many bytes
_COPY_BYTES = 2**24
_SPARE_PAGE = 0  # vLLM gives this page, and this state slot, to nobody

type Page = list[Array]  # on one device: its layers, stacked by shape and dtype
type Address = tuple[str, int]


class GroupPages:
    """The two programs that take whole pages out of one cache group, and put them into it.

    Attributes:
        like: The shapes of a `Page`.
        bytes: Its size.
    """

    def __init__(self, model: CausalModel, index: int, shapes: list[jax.ShapeDtypeStruct]) -> None:
        group = model.cache_groups[index]
        layers = jax.eval_shape(group.gather, shapes, np.zeros(1, np.int32))
        stacks = defaultdict(list)
        for number, layer in enumerate(layers):
            stacks[layer.shape, layer.dtype].append(number)
        self.like = [jax.ShapeDtypeStruct((1, len(each), *shape[1:]), dtype) for (shape, dtype), each in stacks.items()]
        self.bytes = sum(math.prod(like.shape) * like.dtype.itemsize for like in self.like)
        self._shapes = shapes
        self._devices = list(model.mesh.devices.flat)
        self._rounds = min(max(_LAUNCH_BYTES // max(self.bytes, 1), 1), _MOST_ROUNDS) if group.pages_held(1, 1) else 1
        self._by_page = NamedSharding(model.mesh, PartitionSpec(model.mesh.axis_names))
        self._blanks: dict[jax.Device, Page] = {}
        compiler = model.compiler.within(index)
        own = group, list(stacks.values())
        self._read = compiler.jit(_read, *own, out_shardings=self._by_page)
        self._write = compiler.jit(_write, *own, out_shardings=[x.sharding for x in shapes], donate_argnums=0)

    def calls(self) -> list[Call]:
        numbers = self._numbers(())
        one_round = [x.update(shape=(len(self._devices), *x.shape[1:]), sharding=self._by_page) for x in self.like]
        calls = (
            Call(self._read, (self._shapes, numbers)),
            Call(self._write, (self._shapes, numbers, [one_round] * self._rounds)),
        )
        return list(calls) if self.like else []

    def device_for(self, index: int) -> jax.Device | None:
        """The device of the page at that index in a list, or None if it is another host's."""
        device = self._devices[index % len(self._devices)]
        return device if device.process_index == jax.process_index() else None

    def read(self, cache: list[Array], pages: Sequence[int]) -> Iterator[Page | None]:
        """A copy of each page, or None where that is on another host."""
        count = len(self._devices)
        for launch in batched(pages, count * self._rounds):
            rounds = self._read(cache, self._numbers(launch))
            shards = [[{shard.device: shard.data for shard in x.addressable_shards} for x in each] for each in rounds]
            for index in range(len(launch)):
                device = self.device_for(index)
                yield device and [stack[device] for stack in shards[index // count]]

    def write(self, cache: list[Array], pages: Sequence[int], contents: Sequence[Page | None]) -> list[Array]:
        """The reverse of `read`. It consumes the cache, and returns the new one."""
        count = len(self._devices)
        size = count * self._rounds
        for launch, given in zip(batched(pages, size), batched(contents, size), strict=True):
            rounds = [self._joined(given[start : start + count]) for start in range(0, size, count)]
            cache = self._write(cache, self._numbers(launch), rounds)
        return cache

    def _numbers(self, pages: Sequence[int]) -> np.ndarray:
        """A launch's pages, padded, as `[devices, rounds]`."""
        numbers = np.full(self._rounds * len(self._devices), _SPARE_PAGE, np.int32)
        numbers[: len(pages)] = pages
        return numbers.reshape(self._rounds, -1).T.copy()

    def _joined(self, pages: Sequence[Page | None]) -> list[Array]:
        """A page for each device, as arrays over the mesh. Blank ones make up the number."""
        local = []
        for index in range(len(self._devices)):
            if device := self.device_for(index):
                local.append(pages[index] if index < len(pages) else self._blank(device))
        return [
            jax.make_array_from_single_device_arrays((len(self._devices), *like.shape[1:]), self._by_page, shards)
            for like, shards in zip(self.like, zip(*local, strict=True), strict=True)
        ]

    def _blank(self, device: jax.Device) -> Page:
        if device not in self._blanks:
            self._blanks[device] = [jax.device_put(np.zeros(like.shape, like.dtype), device) for like in self.like]
        return self._blanks[device]


class PageServer:
    """This host's transfer server. Nothing here waits: a pull gives arrays at once, which are ready later, or never."""

    def __init__(self, device: jax.Device, host: str) -> None:
        self._server = _transfer_server(device.client, host)
        self._connections: dict[Address, transfer.TransferConnection] = {}
        self.address = host, int(self._server.address().rpartition(":")[2])

    def offer(self, uuid: int, page: Page, seconds: float) -> None:
        """Keep a page until it is pulled. After so many seconds, the next offer or pull drops it."""
        self._server.await_pull(uuid, page, datetime.now() + timedelta(seconds=seconds))

    def pull(self, address: Address, uuid: int, like: list[Any], device: jax.Device, seconds: float) -> Page:
        if address not in self._connections:
            self._connections[address] = self._server.connect(_as_text(*address))
        placed = [each.update(sharding=make_single_device_sharding(device)) for each in like]
        return self._connections[address].pull(uuid, placed, datetime.now() + timedelta(seconds=seconds))

    def disconnect(self, address: Address) -> None:
        """Forget a connection, since one that has failed stays so."""
        self._connections.pop(address, None)


@cache  # one cannot be stopped
def _transfer_server(client: Any, host: str) -> transfer.TransferServer:
    any_port = _as_text(host, 0)
    try:
        return transfer.start_transfer_server(client, any_port, [any_port], _COPIES, _COPY_BYTES)
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"JAX's transfer server cannot start on {host}: {error}") from error


def _as_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _read(group: CacheGroup, stacks: list[list[int]], cache: list[Array], numbers: Array) -> list[list[Array]]:
    layers = group.gather(cache, numbers.ravel())
    stacked = [jnp.stack([layers[number] for number in stack], 1) for stack in stacks]
    by_device = [stack.reshape(*numbers.shape, *stack.shape[1:]) for stack in stacked]
    return [[stack[:, at] for stack in by_device] for at in range(numbers.shape[1])]


def _write(
    group: CacheGroup, stacks: list[list[int]], cache: list[Array], numbers: Array, rounds: list[list[Array]]
) -> list[Array]:
    layers: dict[int, Array] = {}
    for stack, parts in zip(stacks, zip(*rounds, strict=True), strict=True):
        pages = jax.lax.collapse(jnp.stack(parts, 1), 0, 2)
        layers |= {number: pages[:, at] for at, number in enumerate(stack)}
    return group.scatter(cache, numbers.ravel(), [layers[number] for number in sorted(layers)])
