"""Counts what is copied between the host and the devices. JAX's transfer guard misses reads of a CPU device."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import jax
import numpy as np
from jax._src.array import ArrayImpl

from torch_tpu_bridge.compat import replaced


@dataclass
class Traffic:
    """The shapes of the arrays that went each way."""

    fetched: list = field(default_factory=list)
    sent: list = field(default_factory=list)


@contextmanager
def traffic():
    """NumPy reads a CPU device's memory as a buffer, and everything else goes through `_value`."""
    seen = Traffic()

    def reading(function):
        def read(x, *args, **kwargs):
            if isinstance(x, ArrayImpl):
                seen.fetched.append(x.shape)
            return function(x, *args, **kwargs)

        return read

    def send(shape, *args, **kwargs):
        seen.sent.append(tuple(shape))
        return make_array(shape, *args, **kwargs)

    make_array = jax.make_array_from_callback
    with ExitStack() as patches:
        patches.enter_context(replaced(jax, "make_array_from_callback", send))
        patches.enter_context(replaced(ArrayImpl, "_value", property(reading(ArrayImpl._value.fget))))
        for name in "array", "asarray", "ascontiguousarray":
            patches.enter_context(replaced(np, name, reading(getattr(np, name))))
        yield seen
