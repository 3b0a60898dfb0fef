"""The back end of `torch.compile`. Everything in here may import PyTorch.

`backend.py` hands Dynamo's graph to AOTAutograd, and `saving.py` chooses what the forward graph keeps for the backward
one. `splitting.py` cuts each graph of ATen ops into parts, between which PyTorch runs what gradkiln lacks. A `Part` is
recorded and compiled when it is first called, and its programs run on the addresses of PyTorch's tensors.
"""

from gradkiln._pytorch import reading  # noqa: F401 (it refuses a PyTorch that is too old)
