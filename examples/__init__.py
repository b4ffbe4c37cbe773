"""Tutorials and larger examples. It is a package so that `python -m examples.decoder` finds no other of its name."""
