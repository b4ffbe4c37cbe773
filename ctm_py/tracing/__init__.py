"""Runs a kernel's Python once, and records what it does to run-time values as IR.

`source` finds a function's syntax tree and `rewrite` turns its control flow into calls of `frames`, `branches` and
`loops`. Those trace every path, and use `snapshots` and `merging` to carry whatever the paths changed.
"""
