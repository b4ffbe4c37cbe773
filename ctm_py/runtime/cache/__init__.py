"""Finds the builds and the tuning results that exist already.

A build is keyed by its IR (`ir_digest`, `builds`), so it cannot be stale. Skipping the trace that makes the IR is an
optimisation, allowed only when all that the trace could read is of a known kind (`known`) and unchanged (`reads`).
"""
