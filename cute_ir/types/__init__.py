"""Element types, and the arithmetic of their run-time values."""

# These files and `instructions.floats` with its `declaration` import each other, and must: a scalar's operators make
# scalars, some of them by an instruction, and an instruction converts its operands as the operators do.
