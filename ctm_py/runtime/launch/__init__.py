"""Runs a compiled kernel: on a GPU, in the simulator, or again from a recording."""
