"""Named sizes and their ranges, as `--dim` and `--input` spell them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from gradkiln.cli.errors import CommandError

_NUMBER = r"\s*([0-9]{1,12})\s*"
_RANGE = re.compile(rf"(?:{_NUMBER}|\s*)\.\.(?:{_NUMBER}|\s*)(?:@{_NUMBER})?")


class SizeRange(NamedTuple):
    """The values of a named size. An end that is None is left to the model. `example` is the one to compile at."""

    name: str
    min: int | None = None
    max: int | None = None
    example: int | None = None

    @property
    def is_fixed(self) -> bool:
        """Whether it has only one value."""
        return self.max is not None and self.min == self.max

    def nearest(self, size: int) -> int:
        """Return the value within the range that is nearest to a size."""
        return max(size if self.max is None else min(size, self.max), self.min or 0)

    def __str__(self) -> str:
        lowest, highest = ("" if end is None else end for end in (self.min, self.max))
        example = "" if self.example is None else f"@{self.example}"
        return f"{self.name}={highest}" if self.is_fixed else f"{self.name}={lowest}..{highest}{example}"


def parse_range(text: str) -> SizeRange:
    """Read `n=8`, `n=1..64`, `n=1..`, `n=..64` or `n=1..64@8`, or raise `ValueError`."""
    name, _, values = (part.strip() for part in text.rpartition("="))
    if name and re.fullmatch(_NUMBER, values):
        return SizeRange(name, int(values), int(values))
    match = _RANGE.fullmatch(values)
    if not name or not match:
        raise ValueError(f"expected a name and a size or a range, such as n=8 or n=1..512, but got {text!r}")
    found = SizeRange(name, *(None if number is None else int(number) for number in match.groups()))
    if found.max is not None and found.max < (found.min or 0):
        raise ValueError(f"the range {text!r} is empty; write the least size first")
    if found.example is not None and found.nearest(found.example) != found.example:
        raise ValueError(f"the example in {text!r} lies outside the range")
    return found


def by_name(ranges: Iterable[SizeRange]) -> dict[str, SizeRange]:
    """Return the one range of each name. A name that is mentioned bare takes the range that it has elsewhere."""
    found: dict[str, SizeRange] = {}
    for new in ranges:
        bare = SizeRange(new.name)
        old = found.get(new.name, bare)
        if bare not in (old, new) and old != new:
            raise CommandError(f"{new.name} is given two sizes or ranges, {old} and {new}")
        found[new.name] = old if new == bare else new
    return found
