"""A whole training step as one sharded JAX program, with `to_jax` and optax. It needs `pip install optax`.

python examples/training_step.py

Weights, gradients and Adam's state are sharded over all devices and stay there, as in FSDP. So is the batch.
"""

from functools import partial

import jax
import numpy as np
import optax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from transformers import LlamaConfig, LlamaForCausalLM

import torch_tpu_bridge as ttb

jax.config.update("jax_num_cpu_devices", 4)  # simulated devices, for a machine with no TPU
mesh = Mesh(jax.devices(), "data")
by_rows = NamedSharding(mesh, PartitionSpec("data"))

torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
params, apply = ttb.to_jax(LlamaForCausalLM(config))
params = jax.device_put(params, by_rows)
optimizer = optax.adamw(3e-3)
state = optimizer.init(params)
state = optax.tree.set(state, count=jax.device_put(0, NamedSharding(mesh, PartitionSpec())))


@partial(jax.jit, donate_argnums=(0, 1))
def step(params: optax.Params, state: optax.OptState, ids: jax.Array) -> tuple[optax.Params, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(lambda params: apply(params, ids, labels=ids, use_cache=False).loss)(params)
    updates, state = optimizer.update(jax.lax.with_sharding_constraint(gradients, by_rows), state, params)
    return optax.apply_updates(params, updates), state, loss


text = np.frombuffer(b"The quick brown fox jumps over the lazy dog. " * mesh.size, np.uint8).astype(np.int32)
ids = jax.device_put(text.reshape(mesh.size, -1), by_rows)
losses = []
for _ in range(30):
    params, state, loss = step(params, state, ids)
    losses.append(loss)

head = params["lm_head.weight"]
print(f"Each of {mesh.size} devices holds {head.addressable_shards[0].data.shape} of the head's {head.shape}.")
print(f"The loss went from {losses[0]:.1f} to {losses[-1]:.1f}.")
