"""Hooks that replace a model's attention, experts, RoPE and recurrences while it is traced."""
