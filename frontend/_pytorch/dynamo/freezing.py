"""Notices cheaply when the weights that a program has folded are no longer those of a call.

Their addresses tell whether they are the same memory, and their version counters whether it was written. But a write
through `.data` or NumPy counts in no version, and nor does batch normalisation's to its statistics. So a few words of
each weight are compared too. That notices a write to all of a weight, but may miss one to some of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln._pytorch.dynamo.geometry import span
from gradkiln.ir.types import I32, TensorType
from gradkiln.runtime.storage import array_at

_SAMPLES = 4
_WORD = 4


def _words(tensor: Any) -> range:
    """Return the words of all memory that lie within a tensor."""
    start = tensor.data_ptr()
    return range(-(-start // _WORD), (start + span(tensor.shape, tensor.stride()) * tensor.itemsize) // _WORD)


def can_freeze(tensor: Any) -> bool:
    """Whether a write to the tensor would be noticed. One that was made under `inference_mode` has no version."""
    return not tensor.is_inference() and bool(tensor.data_ptr() and _words(tensor))


class Frozen:
    """The state of the tensors at some `places` among a part's inputs. It keeps none of them alive.

    `on_freed` is called when one of them is freed.
    """

    def __init__(self, tensors: Sequence[Any], places: Sequence[int], on_freed: Callable[[], None]) -> None:
        self.places = places
        weights = [tensors[place] for place in places]
        self.addresses = [weight.data_ptr() for weight in weights]
        self._versions = [weight._version for weight in weights]
        # Another tensor may come to lie where one was freed. `note` must not refer to `self`, which would be a cycle.
        freed: list[object] = []
        self._freed = freed

        def note(storage: object) -> None:
            freed.append(storage)
            on_freed()

        self._storages = [weakref.ref(weight.untyped_storage(), note) for weight in weights]
        # The ends are often padding, which training leaves alone.
        words = [_words(weight) for weight in weights]
        sampled = [each[len(each) * (2 * n + 1) // (2 * _SAMPLES + 1)] for each in words for n in range(_SAMPLES)]
        first, last = min(sampled, default=1), max(sampled, default=1)
        # One array spans all the weights, so that one call of NumPy reads all samples. Nothing else in it is touched.
        self._memory = array_at(first * _WORD, TensorType(I32, (last + 1 - first,)))
        self._indices = np.array(sampled, np.int64).reshape(len(weights), _SAMPLES) - first
        self._samples = self._memory[self._indices]

    def holds(self, tensors: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Whether a call's tensors, which lie at these addresses, have the same weights."""
        places = self.places
        if not places:
            return True
        if self._freed or [addresses[place] for place in places] != self.addresses:
            return False
        try:
            versions = [tensors[place]._version for place in places]
        except RuntimeError:
            # One was made under `inference_mode`.
            return False
        return versions == self._versions and bool(self._memory[self._indices].tobytes() == self._samples.tobytes())

    def moved(self, addresses: Sequence[int]) -> list[int]:
        """Return the places at which a call has other memory."""
        return [
            place for place, address in zip(self.places, self.addresses, strict=True) if addresses[place] != address
        ]

    def outdated(self, tensors: Sequence[Any], addresses: Sequence[int]) -> list[int]:
        """Return the places of the weights that have been freed, or that a call shows to have been written."""
        found = []
        for number, place in enumerate(self.places):
            if self._storages[number]() is None:
                found.append(place)
            elif addresses[place] == self.addresses[number]:
                tensor = tensors[place]
                is_same = np.array_equal(self._memory[self._indices[number]], self._samples[number])
                if not is_same or tensor.is_inference() or tensor._version != self._versions[number]:
                    found.append(place)
        return found
