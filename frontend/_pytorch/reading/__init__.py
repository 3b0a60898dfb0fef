"""From PyTorch's FX graphs to plain ones. Everything in here imports PyTorch."""

import torch

# Before this, an exported program forgot what the model's Python had decided from its sizes.
_OLDEST = "2.9"

if torch.__version__ < _OLDEST:
    raise RuntimeError(f"gradkiln needs PyTorch {_OLDEST} or newer to take its models, but this is {torch.__version__}")
