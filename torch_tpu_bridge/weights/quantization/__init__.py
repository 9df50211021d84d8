"""Quantized weights and KV caches: the requested scheme, rounding at load time, and checkpoints' packed formats."""
