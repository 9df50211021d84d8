"""Ragged paged attention: the Pallas TPU kernel and its XLA reference."""
