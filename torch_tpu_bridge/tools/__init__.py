"""The tools behind the commands `plan`, `precompile`, `check`, `bench` and `doctor`."""
