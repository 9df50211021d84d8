"""The front door for notebooks and scripts: `load`, and the model that it returns."""
