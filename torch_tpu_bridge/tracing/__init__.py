"""Traces a whole PyTorch module to the IR: its weights, its state, its arguments and its fingerprint."""
