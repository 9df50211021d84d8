"""Runs calls of any module: finds or makes the program for its arguments, and moves tensors to and from the devices."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import torch
from transformers import Cache

from ..compile_cache.jit import ProgramMemory, XlaCompiler
from ..errors import UnsupportedError
from ..tracing.hooks import has_user_hooks
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Branch, Objects, walk
from .device_copies import DeviceCopies, in_caches, store_buffer
from .gradients import explain_constant_results, gradient_sources
from .program_table import ProgramTable


class NotSelfContained(Exception):
    """A `forward` sets attributes or calls modules outside itself, so the code around it cannot run apart from it."""


class ModuleExecutor:
    """Runs modules on a mesh, with PyTorch tensors in and out. It keeps their programs, and their weights' copies."""

    def __init__(self, compiler: XlaCompiler, x64: bool = True, pads: bool = True) -> None:
        """Without `pads`, each shape has a program of its own. That is for a caller that has its own buckets."""
        self.compiler = compiler
        self.mesh = compiler.mesh
        self.copies = DeviceCopies(compiler)
        self._programs = ProgramTable(compiler, pads)
        self._lock = threading.RLock()
        self._generating = 0
        self._x64 = x64

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Within this, arguments that are one longer than the last call's are expected to go on growing."""
        self._generating += 1
        try:
            yield
        finally:
            self._generating -= 1

    def run(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], alone: bool = False
    ) -> Any:
        """Call `module`. With `alone`, only its `forward` is run, for a caller that runs the hooks and the rest."""
        objects = Objects()
        weights = NamedWeights(module, {})
        given = objects.describe((args, dict(kwargs)))
        sources = gradient_sources(objects.known.values(), weights.tensors.values())
        explain_constant_results(weights.tensors.values())
        cached = any(isinstance(x, Branch) and x.kind and issubclass(x.kind, Cache) for x in walk(given))
        with self._lock, jax.enable_x64(self._x64), torch.inference_mode(False):
            call = self._table().find(module, weights, given, cached or self._generating > 0, alone)
            warn_of_traced_hooks(module, call.external_modules)
            if alone and not call.self_contained:
                raise NotSelfContained
            layouts = call.family.layouts
            arrays = [self.copies.weight(name, weights.tensors[name], layout) for name, layout in layouts.items()]
            for leaf, sharding in zip(call.padded_arguments, call.family.shardings, strict=True):
                arrays.append(self.copies.argument(objects.known[leaf.number], leaf, sharding))
            results = iter(call.family.run(call.numbers, arrays))
            kept = in_caches(call.after)
            for leaf, array in zip(call.made, results, strict=False):
                self.copies.deliver(objects, leaf, array, sources, keep=leaf.number in kept)
            for ((part, name), dtype), shape, array in zip(call.buffers, call.buffer_shapes, results, strict=True):
                store_buffer(part, name, array, shape, dtype, weights)
            return objects.build(call.after)[1]

    def program_memory(self) -> list[ProgramMemory]:
        """The memory of each executable so far."""
        return self._programs.program_memory()

    def release(self) -> None:
        """Free the devices. A later call sends the weights again."""
        self.copies.release()

    def _table(self) -> ProgramTable:
        if torch.is_autocast_enabled("cpu"):
            raise UnsupportedError(
                "torch.autocast is applied only with gradients=True. Or cast the module and its inputs."
            )
        return self._programs


def warn_of_traced_hooks(module: torch.nn.Module, external_modules: list[torch.nn.Module]) -> None:
    for external in filter(has_user_hooks, external_modules):
        warnings.warn(
            f"The hooks of {type(external).__name__} may run only while it is traced, and not at each call, since it "
            f"is not a submodule of {type(module).__name__}. Make it one.",
            stacklevel=5,
        )
