"""Speed, always as a ratio to a peer measured in the same run. `python -m benchmarks` runs the GPU ones."""
