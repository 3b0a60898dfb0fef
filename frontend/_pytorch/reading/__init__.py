"""From PyTorch's FX graphs to plain ones. Everything in here imports PyTorch.

`reader.py` walks a graph, and `plain.py` converts its tensors and sizes. `lowering.py` makes a node of each op that the
table has. Any other is written as its functional twin (`twins.py`) or by one of its `expansions.py`, which run in the
`sandbox.py`, and gets PyTorch's own gradient from `derivatives.py`. `sharing.py` finds the tensors whose strides can be
seen. What none of them can do raises `Lacking`.
"""

import torch

# Before this, an exported program forgot what the model's Python had decided from its sizes.
_OLDEST = "2.9"

if torch.__version__ < _OLDEST:
    raise RuntimeError(f"gradkiln needs PyTorch {_OLDEST} or newer to take its models, but this is {torch.__version__}")
