"""A traced program as a flat list of JAX primitives, and what can be proved about its axes. No torch here."""
