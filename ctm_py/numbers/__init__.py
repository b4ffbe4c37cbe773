"""Functions of numbers, which work on scalars, fragments, vectors and Python's own."""
