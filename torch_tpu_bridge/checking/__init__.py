"""Tells whether a model works, before a TPU is rented."""
