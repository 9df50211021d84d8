"""vLLM's own model classes: how they are built, traced, checked and loaded."""
