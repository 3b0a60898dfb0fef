"""Gives `torch.export` its own `Dim`s for gradkiln's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch.export import Dim

from gradkiln._core.dims import Dim as OwnDim
from gradkiln._core.dims import DimHint

_SUGGESTED_RANGE = re.compile(r"^\s*(\w+) = Dim\('\1'(?:, min=(\d+))?(?:, max=(\d+))?\)$", re.MULTILINE)
# Where a size is divided, PyTorch suggests a multiple in the place of a range, and gives the range only in this way.
_NEEDED_RANGE = re.compile(
    r"values of (\w+) = .* generated guard (?:(\d+) <= L\S+)?(?: and )?(?:L\S+ <= (\d+))?$", re.M
)
# A condition with a product, a quotient or a remainder. Most come from inferring strides, and hold for every size.
_UNPROVED = re.compile(r"satisfy the generated guard .*[*%/]")


class Shapes:
    """A `dynamic_shapes`. Unlike PyTorch's `Dim`, gradkiln's lets the model decide an end that is left out."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        # By the name that PyTorch is given for a `Dim`: the user's, and the ends that the model has needed.
        self._roots: dict[str, OwnDim] = {}
        self._needed: dict[str, tuple[int | None, int | None]] = {}
        # Whether the conditions that PyTorch cannot prove for a whole range become checks at each call.
        self.defers = False

    def _root(self, root: OwnDim) -> Any:
        name = root.name if root.name.isidentifier() else f"dim_{root.name.encode().hex()}"
        if repr(first := self._roots.setdefault(name, root)) != repr(root):
            raise ValueError(f"dynamic_shapes has two Dims of one name, {first!r} and {root!r}")
        lowest, highest = self._needed.get(name, (root.min, root.max))
        return Dim(name, min=lowest, max=highest)

    def spec(self) -> Any:
        """Return it as PyTorch takes it."""
        roots: dict[str, Any] = {}

        def convert(spec: Any) -> Any:
            if isinstance(spec, DimHint):
                hint = getattr(Dim, spec.kind)
                return hint if spec.min is None and spec.max is None else hint(min=spec.min, max=spec.max)
            if isinstance(spec, OwnDim):
                dim = roots.setdefault(spec.root.name, self._root(spec.root))
                scaled = dim if spec.factor == 1 else spec.factor * dim
                return scaled + spec.constant if spec.constant else scaled
            if isinstance(spec, Mapping):
                return {key: convert(item) for key, item in spec.items()}
            return type(spec)(map(convert, spec)) if type(spec) in (tuple, list) else spec

        return convert(self._spec)

    def narrow(self, error: str) -> bool:
        """Take the open ends from the ranges that PyTorch's error suggests, and defer what it could not prove.

        Return whether that changes anything.
        """
        was_deferring = self.defers
        self.defers |= bool(self._roots) and _UNPROVED.search(error) is not None
        before = dict(self._needed)
        for name, lowest, highest in _NEEDED_RANGE.findall(error) + _SUGGESTED_RANGE.findall(error):
            if root := self._roots.get(name):
                self._needed[name] = (
                    int(lowest) if lowest and root.min is None else root.min,
                    int(highest) if highest and root.max is None else root.max,
                )
                before.setdefault(name, (root.min, root.max))
        return self._needed != before or self.defers != was_deferring
