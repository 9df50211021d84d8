"""The compiler: an IR of JAX primitives, the passes over it, and its interpreter. It knows nothing of PyTorch.

`jaxprs.trace` makes a program, `passes.PASSES` transform it, and `interpreter.evaluate` runs it under `jax.jit`.
"""
