"""The back end of `torch.compile`. Everything in here may import PyTorch.

| When | File | Job |
| --- | --- | --- |
| Dynamo has a graph | `backend.py` | Hands it to AOTAutograd, which gives back graphs of ATen ops |
| | `inputs.py`, `options.py` | Describe its inputs, and what the user has asked for |
| | `saving.py` | Chooses what the forward graph keeps for the backward one |
| For each of those | `staging.py`, `splitting.py` | Cut it into *parts*, around the ops that gradkiln lacks |
| | `compiling.py` | Reads the parts, and joins them into the function that AOTAutograd calls |
| A part is called | `part.py` | Finds a program for the call's sizes and weights, and runs it |
| | `recording.py` | Makes one if there is none |
| | `freezing.py`, `overlap.py` | Check what Dynamo does not: the contents of weights, and shared memory |
| | `geometry.py`, `memory.py`, `threads.py` | Lend the program PyTorch's tensors and threads |
"""

from gradkiln._pytorch import reading  # noqa: F401 (it refuses a PyTorch that is too old)
