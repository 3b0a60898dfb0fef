"""PyTorch's graphs as clients of the front-end: `from_torch`, and the back end for `torch.compile`.

`reading/` turns a graph of ATen ops into the plain records of `graph.py`. `evaluation.py` runs each of those through
its translation in `operators/`, eagerly or in a trace, and needs no PyTorch.
"""
