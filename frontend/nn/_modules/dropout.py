"""Dropout as layers."""

from __future__ import annotations

from gradkiln._tensor import Tensor
from gradkiln.nn import functional
from gradkiln.nn._modules.configured import Configured
from gradkiln.nn.functional._dropout import check_probability


class _Dropout(Configured):
    """The settings that every kind of dropout has."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p)
        self.p = p
        self.inplace = inplace


class Dropout(_Dropout):
    """In training mode, zeroes each element with probability `p` and scales the rest."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.dropout`."""
        return functional.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """In training mode, zeroes each channel of a sequence with probability `p` and scales the rest."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.dropout1d`."""
        return functional.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """In training mode, zeroes each channel of an image with probability `p` and scales the rest."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.dropout2d`."""
        return functional.dropout2d(input, self.p, self.training, self.inplace)
