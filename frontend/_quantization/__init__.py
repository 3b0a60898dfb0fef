"""`quantize`: `roles` says how each weight is read, `rounding` makes its codes, and `copying` builds the new module.

How a module holds the result is in `nn/_modules/quantized.py`, and how it is decoded in `_ops/encodings.py`.
"""
