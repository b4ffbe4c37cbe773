"""Element types, and the arithmetic of their run-time values."""
