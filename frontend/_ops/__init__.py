"""The tensor API, with PyTorch's names and meanings, as short compositions of the IR's ops."""
