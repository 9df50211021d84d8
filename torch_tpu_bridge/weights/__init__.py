"""Finds a checkpoint and streams its tensors."""
