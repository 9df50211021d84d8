"""The Pallas matmuls: for quantized weights, and for the experts of an MoE layer."""
