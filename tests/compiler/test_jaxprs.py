import jax
import jax.numpy as jnp

from torch_tpu_bridge.compiler.jaxprs import trace


def forward(x):
    for _ in range(10):
        x = jnp.sin(x)
        x = jnp.cos(x)
    return x


def test_layers_share_their_tracebacks_and_each_node_keeps_its_line():
    nodes = trace(forward, jax.ShapeDtypeStruct((2,), "float32")).nodes
    first = forward.__code__.co_firstlineno
    assert [node.place for node in nodes] == [f"forward, {__file__}:{first + line}" for line in (2, 3)] * 10
    assert len({id(node.traceback) for node in nodes}) == 2
