"""Makes `backward` raise through a compiled result, which autograd would otherwise take for a constant."""

import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch
from torch.autograd import forward_ad

from ..compat import explain_backward_of_constants
from ..errors import UnsupportedError

NO_GRADIENTS = "torch_tpu_bridge computes no gradients through a module from ttb.compile"
_WAY_OUT = "Compile it with gradients=True, or detach the inputs."
_CONSTANT_RESULTS = "If it comes from a module from ttb.compile, compile that with gradients=True."


class CompiledResult(torch.Tensor):
    """A result that requires gradients only so that `backward` raises. It converts and saves as a detached one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.detach().numpy(force=force)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.detach(), memo)


class _NoBackward(torch.autograd.Function):
    """An identity function of a result, which depends on its sources and whose `backward` raises."""

    @staticmethod
    def forward(ctx: object, boxed_result: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        """The result as a `CompiledResult`.

        The result comes in a list, since autograd forbids writes to an input that is returned.
        """
        return torch.Tensor._make_subclass(CompiledResult, boxed_result[0])

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError(f"{NO_GRADIENTS}. {_WAY_OUT}")


def gradient_sources(arguments: Iterable[object], weights: Collection[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors of a call that autograd is following, but for the module's parameters and what it made of those."""
    parameters = [x for x in weights if isinstance(x, torch.nn.Parameter)]
    buffers = [x for x in weights if not isinstance(x, torch.nn.Parameter)]
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    tensors += [x for x in buffers if x.grad_fn is None or not owed_only_to(x, parameters)]
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        raise UnsupportedError(f"{NO_GRADIENTS}, and applies no transform of torch.func. Call the original module.")
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise UnsupportedError(f"{NO_GRADIENTS}, in forward mode either. Call the original module.")
    return [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []


def explain_constant_results(weights: Iterable[torch.Tensor]) -> None:
    """If eager PyTorch's results would have led back to `weights`, have the error from `backward` name the option."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in weights):
        explain_backward_of_constants(_CONSTANT_RESULTS)


def guarded(result: torch.Tensor, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """`result`, as a function of `sources` whose `backward` raises."""
    if sources and (result.is_floating_point() or result.is_complex()):
        return _NoBackward.apply([result], *sources)
    return result


def owed_only_to(result: torch.Tensor, parameters: Iterable[torch.Tensor]) -> bool:
    """Whether autograd's graph leads from `result` to no leaves but `parameters`."""
    own = set(map(id, parameters))
    if result.grad_fn is None:
        return id(result) in own
    pending: list[Any] = [result.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and id(node.variable) not in own:
            return False
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        pending += earlier
    return True


def is_being_trained(module: torch.nn.Module) -> bool:
    """Whether a call is for training: gradients are on, and trainable parameters are in training mode."""
    if not torch.is_grad_enabled():
        return False
    in_training_mode = (submodule for submodule in module.modules() if submodule.training)
    return any(parameter.requires_grad for submodule in in_training_mode for parameter in submodule.parameters())
