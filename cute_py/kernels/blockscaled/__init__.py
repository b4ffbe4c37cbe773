"""Block-scaled matrices: their conversions and their products."""
