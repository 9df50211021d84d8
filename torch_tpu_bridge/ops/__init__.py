"""From PyTorch operators to JAX: the traced tensor, its dispatcher, the lowerings, and the hooks into models."""
