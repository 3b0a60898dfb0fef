"""`from_torch`: how arguments and results are named and nested."""

import collections
import dataclasses
import pickle

import pytest
from importing import Report, module_of

import gradkiln as gk

torch = pytest.importorskip("torch")
export = torch.export.export


Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(scope="module")
def nested():
    def forward(self, x, pair, scale=2.0, mask=None, *, more, flag=True):
        y = (x + pair[0] - pair[1]["a"] + more.scores) * scale
        return Report(y.sum(), {"pair": Pair(y, [y + 1, None, 3]), "peak": y.max(0), "shape": y.shape})

    x = torch.ones(2)
    return gk.from_torch(module_of(forward), (x, (x, {"a": x, "b": "text"})), {"scale": 3.0, "more": Report(scores=x)})


def test_arguments_are_nested_and_named_as_in_the_model(nested, jit):
    x, pair, more = (
        gk.tensor([1.0, 2]),
        [gk.ones(2), {"b": "text", "a": gk.zeros(2)}],
        Report(scores=gk.full((2,), 5.0)),
    )
    call = jit(nested)
    for result in (
        call(x, pair, 3.0, more=more),
        call(more={"scores": more.scores}, scale=3.0, pair=pair, x=x, mask=None, flag=True),
    ):
        assert result.loss.item() == 45 and result.loss is result["loss"] is result[0] and result.extra is None
        assert list(result) == ["loss", "scores"] and repr(result).startswith("Report(loss=tensor(45.")
        low, high = pair_of_results = result[-1]["pair"]
        assert low is pair_of_results.low and high[0].tolist() == [22, 25] and high[1:] == [None, 3]
        assert result.scores["peak"].indices.item() == 1 and result.scores["shape"].numel() == 2
        assert pickle.loads(pickle.dumps(result)).scores["pair"].low.tolist() == [21, 24]


def test_an_iterable_that_export_does_not_know_becomes_tuples():
    class Cache:
        def __init__(self, x):
            self.x = x

        def __iter__(self):
            yield self.x + 1, None

    imported = gk.from_torch(module_of(lambda self, x: Report(extra=Cache(x))), (torch.ones(1),))
    ((keys, window),) = imported(gk.ones(1)).extra
    assert keys.item() == 2 and window is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": 2.0}, ValueError, "scale was fixed at export as 3.0, but is 2.0"),
        ({"scale": ...}, TypeError, "'scale' is missing"),
        ({"flag": False}, TypeError, r"arguments \(x, pair, scale, more\), but 'flag' is none of them"),
        ({"mask": gk.ones(2)}, TypeError, "'mask' is none of them"),
        ({"x": gk.ones(2).double()}, TypeError, "expected x to be float32, as at export, but got float64"),
        ({"x": gk.ones(2, 1)}, ValueError, r"expected x to have 1 dimensions, but got shape \[2, 1\]"),
        ({"x": gk.ones(3)}, ValueError, r"x.shape\[0\] was fixed at export as 2, but is 3"),
        ({"x": torch.ones(2)}, TypeError, "expected x to be a Tensor, but got a PyTorch tensor"),
        ({"pair": [gk.ones(2)]}, TypeError, "expected pair to be a sequence of 2, as at export, but got list of 1"),
        ({"pair": [gk.ones(2), {"a": gk.ones(2)}]}, TypeError, r"pair\[1\] to be a dict with the keys \['a', 'b'\]"),
        ({"pair": [gk.ones(2), {"a": gk.ones(2), "b": ""}]}, ValueError, r"pair\[1\]\['b'\] was fixed at export"),
        ({"more": Report(gk.ones(2), gk.ones(2))}, TypeError, r"but got the keys \['loss', 'scores'\]"),
    ],
)
def test_a_call_unlike_the_export_is_refused(nested, change, error, message):
    x = gk.ones(2)
    good = {"x": x, "pair": (x, {"a": x, "b": "text"}), "scale": 3.0, "more": {"scores": x}}
    with pytest.raises(error, match=message):
        nested(**{name: value for name, value in (good | change).items() if value is not ...})


def test_keywords_of_a_program_cannot_be_given_by_position():
    model = module_of(lambda self, a, b: a - b)
    imported = gk.from_torch(export(model, (), {"b": torch.ones(1), "a": torch.ones(1)}))
    assert imported(a=gk.ones(1), b=gk.zeros(1)).item() == 1
    with pytest.raises(TypeError, match="2 were given by position, and only 0 can be"):
        imported(gk.ones(1), gk.zeros(1))


def test_one_example_for_two_arguments():
    model, x = module_of(lambda self, a, b: a - b), torch.ones(2)
    assert gk.from_torch(model, (x, x))(gk.ones(2), gk.zeros(2)).tolist() == [1, 1]
    with pytest.warns(UserWarning, match="a and b were one tensor at export") as caught:
        gk.from_torch(export(model, (x, x)))
    assert caught[-1].filename == __file__


@dataclasses.dataclass
class Layer:
    states: dict
    dtype: object
    cache: object = None


class Cache:
    """Like that of transformers for recurrent layers, whose iterator is for attention alone."""

    def __init__(self, x):
        self.layers, self.length = [Layer({0: 2 * x}, x.dtype, self)], 7

    def __iter__(self):
        return (layer.keys for layer in self.layers)


def test_an_unknown_object_in_a_result_becomes_a_record():
    result, cache = gk.from_torch(module_of(lambda self, x: (x + 1, Cache(x + 1))), (torch.ones(2),))(gk.ones(2))
    assert cache.length == 7 and list(cache.layers[0]) == ["states"]
    assert gk.equal(cache.layers[0].states[0], 2 * result)
