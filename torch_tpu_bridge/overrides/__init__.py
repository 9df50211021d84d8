"""Native Flax models, used only when asked for. A trace of one goes through the same passes as a PyTorch model's."""
