"""Runs calls of a module whose results take part in PyTorch's autograd."""

import copy
import weakref
from collections.abc import Hashable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import jax
import torch
from jax import Array
from torch.autograd import forward_ad

from ..compat import without_torchax_modes
from ..compile_cache.jit import ProgramMemory, XlaCompiler
from ..compiler.ir import Value
from ..errors import UnsupportedError
from ..ops.random import DRAWS, new_seed
from ..tracing.call import Source, TracedBackward, trace_call
from ..tracing.joint import SEED_NAME, trace_joint
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Leaf, Objects, leaves
from .call_traces import PreparedCall
from .device_copies import DeviceCopies, store_tensor, write_argument
from .device_tensor import DeviceValue
from .joint_executables import JointExecutables
from .module_executor import ModuleExecutor, NotSelfContained, warn_of_traced_hooks
from .program_table import ProgramTable
from .shape_families import ShapeFamily


class AutogradExecutor(ModuleExecutor):
    """The executor of `compile(module, gradients=True)`. It also applies autocast, and draws random numbers.

    A call that needs neither gradients nor random numbers is run as any other executor would run it.
    """

    def __init__(self, compiler: XlaCompiler) -> None:
        super().__init__(compiler)
        self._tables: dict[Hashable, ProgramTable] = {}
        self._executables: dict[tuple[ShapeFamily, int], JointExecutables] = {}
        self._random: set[Hashable] = set()  # the modules that draw random numbers, each with its training flags

    def run(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], alone: bool = False
    ) -> Any:
        objects = Objects()
        weights = NamedWeights(module, {})
        given = objects.describe((args, dict(kwargs)))
        tensors: dict[Source, torch.Tensor] = dict(weights.tensors.items())
        tensors |= {leaf.number: objects.known[leaf.number] for leaf in leaves(given)}
        sources = _sources(tensors)
        mode = module, *(part.training for part in module.modules())
        if not sources and mode not in self._random:
            try:
                return super().run(module, args, kwargs, alone)
            except UnsupportedError as error:
                if DRAWS not in str(error):
                    raise
                self._random.add(mode)
        # Leaving inference mode turns gradients on.
        with self._lock, jax.enable_x64(True), torch.inference_mode(False), torch.set_grad_enabled(bool(sources)):
            call = self._table(sources).find(module, weights, given, False, alone)
            warn_of_traced_hooks(module, call.external_modules)
            if alone and not call.self_contained:
                raise NotSelfContained
            results = iter(self._results(call, tensors))
            for leaf, tensor in zip(call.made, results, strict=False):
                if objects.known.setdefault(leaf.number, tensor) is not tensor:
                    write_argument(objects, leaf, tensor)
            for ((part, name), _), tensor in zip(call.buffers, results, strict=True):
                if name in part._buffers:
                    store_tensor(part, name, tensor, weights)
                else:
                    setattr(part, name, tensor)
            return objects.build(call.after)[1]

    def program_memory(self) -> list[ProgramMemory]:
        plain = [memory for table in self._tables.values() for memory in table.program_memory()]
        return plain + [memory for each in self._executables.values() for memory in each.memory()]

    def _table(self, sources: tuple[Source, ...] | None = None) -> ProgramTable:
        """The program table for the current autocast setting. With `sources`, its programs are joint ones."""
        key = sources, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        if key not in self._tables:
            tracer = trace_call if sources is None else partial(trace_joint, sources)
            self._tables[key] = ProgramTable(self.compiler, tracer=tracer)
        return self._tables[key]

    def _results(self, call: PreparedCall, tensors: Mapping[Source, torch.Tensor]) -> list[torch.Tensor]:
        """Run the forward pass. Its results are `made` and then `buffers`, as one node of autograd's graph."""
        family = call.family
        program = family.padded.program
        kinds = [(leaf.shape, leaf.dtype) for leaf in call.made]
        kinds += [(shape, dtype) for (_, dtype), shape in zip(call.buffers, call.buffer_shapes, strict=False)]
        if (family, len(kinds)) not in self._executables:
            self._executables[family, len(kinds)] = JointExecutables(family.padded, len(kinds), self.compiler)
        executables = self._executables[family, len(kinds)]

        inputs: dict[Value, Array] = {}
        origins: dict[Value, Source] = {}  # but for buffers, which later calls may write to
        for name, value in program.weights.items():
            if name == SEED_NAME:
                inputs[value] = self.compiler.put(new_seed())
            else:
                inputs[value] = self.copies.weight(name, tensors[name], family.layouts[name])
                if isinstance(tensors[name], torch.nn.Parameter):
                    origins[value] = name
        for value, leaf in zip(program.arguments, call.padded_arguments, strict=True):
            inputs[value] = self.copies.argument(tensors[leaf.number], leaf)
            origins[value] = leaf.number
        arrays, kept = executables.forward(call.numbers, inputs)
        results = [DeviceValue(array).fetch(*kind) for array, kind in zip(arrays, kinds, strict=True)]

        written = {leaf.number for leaf in call.made}
        saved = [tensors[origins[x]] for x in executables.joint.saved if x in origins and origins[x] not in written]
        saved = [x for x in saved if not x.is_inference()]
        return _PendingBackward(call, executables, self.copies, kept).attach(results, tensors, saved)


def _sources(tensors: Mapping[Source, torch.Tensor]) -> tuple[Source, ...]:
    """The weights and arguments that autograd is following."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise UnsupportedError("The transforms of torch.func do not apply to a compiled module. Use ttb.to_jax.")
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors.values()):
        raise UnsupportedError("A compiled module has no forward-mode derivatives. Call the original module.")
    return tuple(source for source, x in tensors.items() if x.requires_grad) if torch.is_grad_enabled() else ()


class _PendingBackward:
    """The backward pass of one call, with the arrays that it needs, which stay on the devices."""

    def __init__(
        self, call: PreparedCall, executables: JointExecutables, copies: DeviceCopies, kept: dict[Value, Array]
    ) -> None:
        assert call.backward
        self._traced: TracedBackward = call.backward
        self._numbers = call.numbers
        self._executables = executables
        self._copies = copies
        self._kept: dict[Value, Array] | None = kept
        self._kinds: list[tuple[torch.Size, torch.dtype]] = []  # of the gradients
        self._observed: dict[int, _Observers] = {}

    def attach(
        self, results: list[torch.Tensor], tensors: Mapping[Source, torch.Tensor], saved: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The results, of which those that require gradients now lead back to this."""
        differentiable = self._traced.differentiable
        sources = [tensors[source] for source in self._traced.reached]
        if not differentiable:
            return results
        self._kinds = [(x.shape, x.dtype) for x in sources]
        outputs = _CompiledCall.apply(self, [results[index] for index in differentiable], saved, *sources)
        for index, output in zip(differentiable, outputs, strict=True):
            results[index] = output
            if index in self._traced.upstream_of and output.requires_grad:
                self._observed[index] = _Observers(output)
        return results

    def run(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The gradients of the sources, from those of the results. None stands for one that is not computed."""
        present = {index: x for index, x in zip(self._traced.differentiable, gradients, strict=True) if x is not None}
        found: list[torch.Tensor | None] = [None] * len(self._kinds)
        if not present:
            return found
        self._check(present.keys())
        assert self._kept is not None
        joint = self._executables.joint
        with without_torchax_modes(), jax.set_mesh(None), jax.enable_x64(True):
            cotangents = {
                index: self._copies.argument(present[index], Leaf(index, value.shape, present[index].dtype))
                for index, value in joint.cotangents.items()
                if index in present
            }
            arrays = self._executables.backward(self._numbers, self._kept, frozenset(present), cotangents)
            for index, array in arrays.items():
                found[index] = DeviceValue(array).fetch(*self._kinds[index])
        if self._kept and not torch._C._autograd._get_current_graph_task_keep_graph():
            self._kept = None
        return found

    def _check(self, present: Set[int]) -> None:
        if error := self._traced.error:
            raise copy.copy(error)
        if torch.is_grad_enabled():
            raise UnsupportedError("A compiled module has no second derivatives, so create_graph must be False.")
        if self._kept is None:
            raise RuntimeError(
                "Trying to backward through a compiled module a second time, but its saved values have been freed. "
                "Specify retain_graph=True the first time."
            )
        if any(each.exist() and present & self._traced.upstream_of[index] for index, each in self._observed.items()):
            raise UnsupportedError(
                "A result of a compiled module has a hook or retain_grad(), but it would miss the gradient that comes "
                "by way of the module's other results. Take that tensor from a forward hook instead."
            )


class _Observers:
    """Tells whether a user is watching the gradient of a tensor, without keeping the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        tensor.register_hook(lambda _: None).remove()  # the table of hooks is made with the first
        self._hooks = tensor._backward_hooks
        self._tensor = weakref.ref(tensor)

    def exist(self) -> bool:
        tensor = self._tensor()
        return bool(self._hooks) or (tensor is not None and tensor.retains_grad)


class _CompiledCall(torch.autograd.Function):
    """One call of a compiled module, as a node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, pending: _PendingBackward, results: list[torch.Tensor], saved: list[torch.Tensor], *sources: Any
    ) -> tuple[torch.Tensor, ...]:
        """Pass the results through.

        `saved` are on the devices already. They are saved only so that a write to one raises, as in eager.
        """
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018
        return None, None, None, *ctx.pending.run(gradients)
