"""The optional serving features: LoRA, images, pooling and speculative decoding."""
