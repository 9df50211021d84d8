"""The library's entry points for notebooks and scripts: `load`, `compile`, and the `Model` that `load` returns."""
