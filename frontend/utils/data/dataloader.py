"""The loader, which joins a data set, an order and a way to make batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from gradkiln._ops.creation import adopt, tensor
from gradkiln._ops.random import Generator
from gradkiln.utils.data._collate import default_collate, default_convert
from gradkiln.utils.data.dataset import Dataset, Subset, TensorDataset, _fetch, _is_stream
from gradkiln.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_Sample = TypeVar("_Sample", covariant=True)
# These are built into one another, so that assigning to one would have no effect.
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last")


def get_worker_info() -> None:
    """Return None, which tells a data set that it is not in a worker process. There are none."""


def _gathered(dataset: Any, indices: Any) -> list[Any] | None:
    """Return a batch of a plain `TensorDataset` with one op for each tensor, or None for any other data set."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if type(dataset) is not TensorDataset or set(map(type, indices)) != {int}:
        return None
    rows = tensor(list(indices))
    return [adopt(whole)[rows].contiguous() for whole in dataset.tensors]


class DataLoader(Generic[_Sample]):
    """An iterable of batches, which are made in the calling thread.

    The options for worker processes and pinned memory are hints, and are ignored; `worker_init_fn` is never called.
    """

    def __init__(
        self,
        dataset: Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        is_stream = _is_stream(dataset)
        has_order = bool(shuffle) or sampler is not None
        if num_workers < 0 or timeout < 0:
            raise ValueError(f"num_workers and timeout must not be negative, but are {num_workers} and {timeout}")
        if is_stream and (has_order or batch_sampler is not None):
            raise ValueError("an IterableDataset has its own order, and takes no shuffle, sampler or batch_sampler")
        if shuffle and sampler is not None:
            raise ValueError("pass either shuffle or sampler, not both")
        if batch_sampler is not None and (batch_size != 1 or has_order or drop_last):
            raise ValueError("batch_sampler cannot be combined with batch_size, shuffle, sampler or drop_last")
        if batch_size is None and drop_last:
            raise ValueError("drop_last needs a batch_size")
        source: Any = dataset
        self.dataset = source
        if sampler is None and not is_stream:
            sampler = RandomSampler(source, generator=generator) if shuffle else SequentialSampler(source)
        self.sampler = sampler
        self.batch_size = batch_size if batch_sampler is None else None
        self.drop_last = drop_last
        # A stream's samples take the place of indices.
        self._order = source if sampler is None else sampler
        if self.batch_size is not None:
            batch_sampler = BatchSampler(self._order, self.batch_size, drop_last)
        self.batch_sampler: Any = batch_sampler
        self.collate_fn: Callable[[Any], Any] = collate_fn or (
            default_convert if batch_sampler is None else default_collate
        )
        self.generator = generator
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = persistent_workers
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "collate_fn" in vars(self):
            raise ValueError(f"the {name} of a DataLoader cannot be changed; make a new DataLoader")
        super().__setattr__(name, value)

    def _requests(self) -> Any:
        return self._order if self.batch_sampler is None else self.batch_sampler

    def _load(self, request: Any) -> Any:
        if _is_stream(self.dataset):
            return self.collate_fn(request)
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[request])
        if self.collate_fn is default_collate and (batch := _gathered(self.dataset, request)):
            return batch
        return self.collate_fn(_fetch(self.dataset, request))

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def __len__(self) -> int:
        return len(self._requests())


class _Batches(Iterator[Any]):
    """One pass. Unlike a generator, it has a length and can go on after a sample has raised."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._requests = iter(loader._requests())

    def __next__(self) -> Any:
        return self._loader._load(next(self._requests))

    def __len__(self) -> int:
        return len(self._loader)
