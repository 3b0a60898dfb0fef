"""Data sets, samplers and the loader."""

import collections

import numpy as np
import pytest
from comparing import assert_same

import gradkiln as gk
from gradkiln.utils import data

Pair = collections.namedtuple("Pair", "a b")
SAMPLES = [{"x": np.full(2, n, np.float32), "pair": Pair(n, n / 2), "name": f"n{n}", "on": n > 1} for n in range(5)]


def table(T):
    return T.utils.data.TensorDataset(T.arange(14.0).reshape(2, 7).t(), T.arange(7))


def stream(T):
    class Stream(T.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    return Stream()


LOADERS = {
    "tensors": lambda T, D: D.DataLoader(table(T), 3),
    "drop_last": lambda T, D: D.DataLoader(table(T), 3, drop_last=True, pin_memory=False),
    "containers": lambda T, D: D.DataLoader(SAMPLES, 2),
    "unbatched": lambda T, D: D.DataLoader(SAMPLES, None),
    "sampler": lambda T, D: D.DataLoader(table(T), 2, sampler=[6, -2, 0]),
    "batch_sampler": lambda T, D: D.DataLoader(table(T), batch_sampler=[[1], [4, 2]]),
    "collate_fn": lambda T, D: D.DataLoader(range(5), 2, collate_fn=sum),
    "subsets": lambda T, D: D.DataLoader(D.Subset(D.Subset(table(T), [5, 3, 1]), [2, 0]), 2),
    "joined": lambda T, D: D.DataLoader(table(T) + D.Subset(table(T), [1]), 5),
    "streams": lambda T, D: D.DataLoader(stream(T) + stream(T), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_batches_equal_pytorchs(name):
    torch = pytest.importorskip("torch")
    assert_same(*(list(LOADERS[name](T, T.utils.data)) for T in (gk, torch)), exact=True)


def test_shuffling_visits_each_sample_once_in_an_order_that_the_seed_decides():
    def two_passes():
        gk.manual_seed(1)
        loader = data.DataLoader(data.TensorDataset(gk.arange(50)), 8, shuffle=True, num_workers=2)
        assert len(loader) == 7
        return [gk.cat([batch for (batch,) in loader]).tolist() for _ in range(2)]

    first, second = two_passes()
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert two_passes() == [first, second]


def test_writing_to_a_batch_leaves_the_data_alone():
    dataset = table(gk)
    next(iter(data.DataLoader(dataset, 7)))[1].zero_()
    assert dataset.tensors[1].tolist() == list(range(7))


def test_random_splits_share_no_sample():
    parts = data.random_split(range(11), [0.5, 0.3, 0.2], gk.Generator().manual_seed(0))
    assert list(map(len, parts)) == [6, 3, 2] and sorted(n for part in parts for n in part) == list(range(11))


def test_random_samplers_draw_what_they_should():
    drawn = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000)))
    assert drawn[1] == 0 and drawn[2] == pytest.approx(3000, abs=120)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]
    assert sorted(data.SubsetRandomSampler([9, 4, 6])) == [4, 6, 9]
    assert np.bincount(list(data.RandomSampler(range(3), num_samples=9))).tolist() == [3, 3, 3]
    assert len(set(data.RandomSampler(range(100), replacement=True))) < 80


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (ValueError, "batch_size must be a positive", lambda: data.DataLoader(SAMPLES, 0)),
        (ValueError, "either shuffle or sampler", lambda: data.DataLoader(SAMPLES, 1, True, [0])),
        (ValueError, "its own order", lambda: data.DataLoader(stream(gk), shuffle=True)),
        (ValueError, "cannot split 5", lambda: data.random_split(SAMPLES, [2, 2])),
        (AssertionError, "same number of rows", lambda: data.TensorDataset(gk.ones(2), gk.ones(3))),
        (RuntimeError, "one length", lambda: data.default_collate([[1], [1, 2]])),
        (TypeError, "NoneType", lambda: data.default_collate([None])),
    ],
)
def test_mistakes_name_their_cause(error, cause, call):
    with pytest.raises(error, match=cause):
        call()


def test_strings_in_tuples_are_collated_as_a_tuple_and_in_dicts_as_a_list():
    assert data.default_collate([(1, "a"), (2, "b")])[1] == ("a", "b")
    assert data.default_collate([{"name": "a"}, {"name": "b"}]) == {"name": ["a", "b"]}
