"""Attention over a paged cache, in pure JAX: the Pallas TPU kernel and its XLA twin."""
