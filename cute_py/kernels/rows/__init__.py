"""Kernels that work row by row: softmax, the norms, reductions and rotary embedding."""
