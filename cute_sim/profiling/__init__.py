"""Counts what a launch costs, line by line: sectors, bank conflicts, TMA bytes, MMA work and waits."""
