"""Compiles for a TPU that is not there: to say what a model needs, or to fill the compile cache."""
