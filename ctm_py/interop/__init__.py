"""What PyTorch needs to be told of launches. Only `torch_nodes` imports torch."""
