"""Copies that eager mode would not make at every size: `x.T.reshape(-1)` is a view of `x` if that has one row.

Asking which it is would cost a fact such as `rows > 1`, and so a second trace or a narrower export. Few programs can
tell the difference, so the trace copies, and asks only if one of the two is written and the other then read, or if both
outlive the call. `contiguous()` would even return the very tensor, so whatever treats that as an object asks too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


class PossibleViews:
    """Storages that at some sizes are one. Each of the `questions` makes facts, and tells whether two then are."""

    def __init__(self, give_up: Callable[[], NoReturn]) -> None:
        self.members: list[object] = []
        self.questions: list[Callable[[], bool]] = []
        # The insides of the tensors that may be one object with another.
        self.twins: list[object] = []
        self._give_up = give_up
        self._stale: set[object] = set()
        self._outliving: set[object] = set()

    def note_write(self, storage: object) -> None:
        """Note that the other members may have missed a write."""
        self.note_read(storage)
        self._stale.update(member for member in self.members if member is not storage)
        if self._stale & self._outliving:
            self._ask()

    def note_read(self, storage: object) -> None:
        """Note that the elements of a member are used."""
        if storage in self._stale:
            self._ask()

    def note_outliving(self, storage: object) -> None:
        """Note that the caller has a member, or will get it."""
        self.note_read(storage)
        self._outliving.add(storage)
        if len(self._outliving) > 1:
            self._ask()

    def note_identity(self, impl: object) -> None:
        """Note that it matters which object a tensor is, and not only which elements it has."""
        if any(impl is twin for twin in self.twins):
            self._ask()

    def _ask(self) -> None:
        questions, self.questions = self.questions, []
        if any(question() for question in questions):
            self._give_up()
