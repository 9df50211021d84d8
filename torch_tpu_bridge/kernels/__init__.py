"""Kernels in pure JAX: paged attention, the grouped matmul of MoE layers, and quantized matmuls."""
