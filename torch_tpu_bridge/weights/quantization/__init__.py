"""Weights and caches in few bits: what was asked for, how a matrix is rounded, and how checkpoints pack one."""
