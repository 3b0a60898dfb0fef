"""From PyTorch's FX graphs to plain ones. Everything in here imports PyTorch."""
