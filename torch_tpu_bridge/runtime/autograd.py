"""Runs calls of a module whose results take part in PyTorch's autograd."""

from .module_executor import ModuleExecutor


class AutogradExecutor(ModuleExecutor):
    """The executor of `compile(module, gradients=True)`."""
