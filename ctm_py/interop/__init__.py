"""The outside world: arrays of any framework, autograd and the CUDA driver. Only `torch_nodes` imports torch."""
