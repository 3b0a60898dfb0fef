"""Collections of samples, and ways to join and split them."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from gradkiln._core.pytorch import is_pytorch
from gradkiln._ops.random import Generator, randperm
from gradkiln._tensor import Tensor

__all__ = ["ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "Subset", "TensorDataset", "random_split"]

_Sample = TypeVar("_Sample", covariant=True)


class Dataset(Generic[_Sample]):
    """Samples by index. A subclass defines `__getitem__`, normally `__len__`, and `__getitems__` to fetch many."""

    def __getitem__(self, index: Any) -> _Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__()")

    def __add__(self, other: Dataset[Any]) -> Dataset[Any]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_Sample], Iterable[_Sample]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __add__(self, other: Dataset[Any]) -> Dataset[Any]:
        return ChainDataset([self, other])


def _is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or is_pytorch(dataset, "utils.data.IterableDataset")


def _fetch(dataset: Any, indices: Any) -> Any:
    """Return several samples, with one call if the data set offers that."""
    many = getattr(dataset, "__getitems__", None)
    return many(indices) if many else [dataset[index] for index in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Samples that are a row of each of the `tensors`."""

    def __init__(self, *tensors: Tensor) -> None:
        sizes = [tensor.size(0) for tensor in tensors]
        if len(set(sizes)) > 1:
            raise AssertionError(f"the tensors must have the same number of rows, but have {sizes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[_Sample]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[_Sample], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, idx: Any) -> _Sample:
        return self.dataset[[self.indices[i] for i in idx] if isinstance(idx, list) else self.indices[idx]]

    def __getitems__(self, indices: list[int]) -> Any:
        # A subclass that changes the samples must see each of them.
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return _fetch(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[_Sample]):
    """Data sets with indices, end to end."""

    def __init__(self, datasets: Iterable[Dataset[_Sample]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets:
            raise AssertionError("ConcatDataset needs at least one data set")
        if any(map(_is_stream, self.datasets)):
            raise AssertionError("ConcatDataset cannot index an IterableDataset; use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= idx < len(self):
            raise (ValueError if idx < 0 else IndexError)(f"index {idx} is out of range for {len(self)} samples")
        idx = idx % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, idx)
        return self.datasets[part][idx - self.cumulative_sizes[part - 1] if part else idx]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Streams, one after another."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets: Iterable[Any] = datasets

    def __iter__(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not _is_stream(dataset):
                raise AssertionError(f"ChainDataset needs IterableDatasets, but got {type(dataset).__name__}")
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def _counts(shares: Sequence[float], total: int) -> list[int]:
    """Round each share of `total` down, and deal out the rest from the first on."""
    if not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"each fraction must be from 0 to 1, but got {list(shares)}")
    counts = [math.floor(total * share) for share in shares]
    for extra in range(total - sum(counts)):
        counts[extra % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"split {counts.index(0)} of random_split is empty", stacklevel=3)
    return counts


def random_split(dataset: Any, lengths: Sequence[Any], generator: Generator | None = None) -> list[Subset[Any]]:
    """Deal the samples at random into subsets. `lengths` are their sizes, or fractions that add up to 1."""
    total = len(dataset)
    counts = _counts(lengths, total) if math.isclose(sum(lengths), 1) and sum(lengths) <= 1 else lengths
    if sum(counts) != total or min(counts, default=0) < 0:
        raise ValueError(f"cannot split {total} samples into {list(lengths)}")
    order = randperm(total, generator=generator).tolist()
    return [Subset(dataset, order[start:end]) for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])]
