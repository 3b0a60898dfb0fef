"""What a trace hands to code that it does not watch, or gets from such code, is checked, warned of or refused."""

import abc
import array
import configparser
import contextlib
import copy
import dataclasses
import datetime
import decimal
import fractions
import functools
import hashlib
import importlib
import inspect
import io
import itertools
import json
import logging
import multiprocessing
import os
import pathlib
import queue
import random
import re
import secrets
import sys
import threading
import time
import types
import typing
import uuid
import warnings

import numpy as np
import pytest
import rich
import scipy.special
import scipy.stats
from following import X, assert_follows, setting

import gradkiln as gk


def test_a_cached_function_is_asked_again_with_each_calls_tensors():
    mask = functools.lru_cache(maxsize=4)(lambda lengths: gk.arange(4) < lengths[:, None])
    pooled = gk.compile(lambda x, lengths: (x * mask(lengths)).sum(1))
    for lengths in ([1, 2], [4, 3], [0, 1]):
        assert pooled(gk.ones(2, 4), gk.tensor(lengths)).tolist() == lengths
    assert gk.debug.retrace_reasons(pooled) == []


def test_the_result_of_a_cached_function_and_its_clearing():
    rate = [1.0]
    model = functools.cache(lambda: gk.nn.Dropout(rate[0]))

    def replace():
        rate[0] = 0.0
        model.cache_clear()

    assert_follows(lambda x: model()(x), lambda: model().eval(), lambda: model().train(), replace)


def test_a_cached_function_takes_a_dtype():
    ramp = functools.cache(lambda size, dtype: gk.arange(size, dtype=dtype))
    assert gk.compile(lambda x: x * ramp(len(x), x.dtype))(X).tolist() == [0, 1]


def test_a_cached_function_of_an_argument_that_would_miss_the_calls_writes(tmp_path):
    weight = gk.ones(2)
    scaled = functools.cache(lambda x: x * weight)
    with pytest.warns(gk.UncheckedWarning, match="scaled is given x after writes"):
        gk.compile(lambda x: (weight.add_(1), scaled(x)))(X)
    with pytest.raises(gk.CompileError, match=r"the cached function scaled.* is given an argument"):
        gk.aot.export(lambda x: scaled(x) + 1, (X,), tmp_path / "cached.gk")


def test_a_cached_function_that_is_cleared_sees_the_calls_writes():
    state = types.SimpleNamespace(scale=1)
    table = functools.cache(lambda: state.scale)

    @gk.compile
    def function():
        outer, state.scale = state.scale, 5
        found, state.scale = table(), outer
        return found

    assert [function(), table.cache_clear(), function()] == [5, None, 5]


def test_a_relative_import_inside_the_function(tmp_path, monkeypatch):
    (package := tmp_path / "tuned").mkdir()
    (package / "config.py").write_text("SCALE = 2.0")
    (package / "__init__.py").write_text("def f(x):\n    from .config import SCALE\n    return x * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    config = importlib.import_module("tuned.config")
    replace = functools.partial(monkeypatch.setitem, sys.modules, "tuned.config", types.SimpleNamespace(SCALE=5.0))
    assert_follows(sys.modules.pop("tuned").f, setting(config, "SCALE", 3.0), replace)


def test_a_dataset_of_tensors():
    part = gk.utils.data.Subset(gk.utils.data.TensorDataset(gk.arange(8.0)), [1, 2])
    replace = setting(part.dataset, "tensors", (gk.arange(8.0) * 2,))
    assert_follows(lambda x: x * part[0][0] + len(part), setting(part, "indices", [5, 6, 7]), replace)


P, Q = gk.ones(1), gk.ones(1)
EXEMPT, SPECIAL, NAMED, MEMBERS = {id(Q)}, id(Q), {str(id(Q))}, {Q}
IS_EXEMPT = {
    "set": lambda t: id(t) in EXEMPT,
    "copy": lambda t: id(t) in set(EXEMPT),
    "equal": lambda t: id(t) == SPECIAL,
    "text": lambda t: str(id(t)) in NAMED,
    "map": lambda t: not EXEMPT.isdisjoint(map(id, [t])),
    "hash": lambda t: t in MEMBERS,
    "is": lambda t: t is Q,
    "any": lambda t: any(t is other for other in MEMBERS),
}


@pytest.mark.parametrize("name", IS_EXEMPT)
@pytest.mark.parametrize("order", [(P, Q), (Q, P)], ids=["other first", "exempt first"])
def test_the_identity_of_an_argument(name, order):
    decay = gk.compile(lambda t: t * (1 if IS_EXEMPT[name](t) else 0.5))
    assert [decay(t).item() for t in order * 2] == [1 if t is Q else 0.5 for t in order * 2]


def test_identities_that_are_only_told_from_each_other_need_no_new_trace():
    @gk.compile
    def total(*tensors):
        seen = set()
        return sum(t for t in tensors if id(t) not in seen and not seen.add(id(t)))

    assert [total(gk.ones(()), gk.ones(())).item() for _ in range(3)] == [2, 2, 2]
    assert gk.debug.retrace_reasons(total) == [] and total(*[gk.ones(())] * 2).item() == 1


def test_an_abstract_class_that_gains_a_subclass():
    class Doubled(abc.ABC):  # noqa: B024
        pass

    thing = types.SimpleNamespace()
    assert_follows(lambda x: x * (2 if isinstance(thing, Doubled) else 1), lambda: Doubled.register(type(thing)))


def test_a_class_that_gains_a_special_method_or_another_base():
    class A:
        scale = 2

    class B:
        scale = 3

    class Thing(A):
        pass

    thing = Thing()
    changes = setting(Thing, "__bases__", (B,)), setting(B, "__bool__", lambda self: False)
    assert_follows(lambda x: x * (thing.scale if thing else 7), *changes, setting(thing, "__class__", A))


def test_a_layer_of_ours_that_is_patched(monkeypatch):
    layer = gk.nn.ReLU()
    patch = functools.partial(monkeypatch.setattr, gk.nn.ReLU, "forward", lambda self, x: x * 2)
    method = functools.partial(monkeypatch.setattr, gk.Tensor, "neg", lambda x: x * 5)
    assert_follows(lambda x: layer(x).neg(), patch, method)


def test_state_behind_a_librarys_properties():
    shared, logger, flag = multiprocessing.Value("d", 2.0), logging.Logger("own"), threading.Event()
    parser = configparser.ConfigParser()
    parser.read_dict({"model": {"scale": "1"}})

    def function(x):
        return x * shared.value * parser.getfloat("model", "scale") + logger.getEffectiveLevel() + flag.is_set()

    changes = setting(shared, "value", 3.0), lambda: logger.setLevel(10), lambda: parser.set("model", "scale", "2")
    assert_follows(function, *changes, flag.set)


def test_an_array_that_is_written_through_a_view_or_by_numpy():
    counts = np.zeros(4)

    @gk.compile
    def count(x):
        counts[1:][0] += 1
        np.add(counts[2:3], 2, out=counts[2:3])
        np.copyto(counts[3:], counts[3] + 3)
        return x * float(counts.sum())

    assert [count(X)[0].item() for _ in range(3)] == [6, 12, 18] and counts.tolist() == [0, 3, 6, 9]


def test_what_a_library_has_written_is_taken_back_after_a_failure():
    order, numbers = list(range(10)), array.array("d", [1.0])

    def function():
        random.Random(1).shuffle(order)
        numbers.append(2.0)
        raise ValueError("failed")

    with pytest.raises(ValueError, match="failed"):
        gk.compile(function)()
    assert order == list(range(10)) and numbers.tolist() == [1.0]


@dataclasses.dataclass
class Options:
    scale: float = 2.0
    names: tuple = ("a", "b")


OPTIONS, LOGGER, FOLDER = Options(), logging.getLogger("gradkiln.tests"), pathlib.Path("runs")


class Stamping(logging.Formatter):
    def format(self, record):
        return f"{time.time()} {super().format(record)}"


(STAMPED := logging.Logger("stamped")).addHandler(logging.StreamHandler(io.StringIO()))
STAMPED.handlers[0].setFormatter(Stamping("%(asctime)s %(message)s"))


def raising_again(error):
    try:
        with gk.no_grad(), contextlib.suppress(IndexError):
            try:
                raise error
            except KeyError:
                raise
            finally:
                error = None
    except (KeyError, ValueError):
        return 1


ORDINARY = {
    "formatter": lambda: STAMPED.warning("step") if OPTIONS.names else None,
    "console": lambda: rich.print("step"),
    "exceptions": lambda: [raising_again(error) for error in (KeyError, IndexError, ValueError)],
    "logger": lambda: LOGGER.warning("%s at %s", OPTIONS, X.shape),
    "new logger": lambda: logging.getLogger("gradkiln.tests.new").info("step"),
    "level": lambda: LOGGER.isEnabledFor(logging.DEBUG),
    "print": lambda: print(OPTIONS, X, file=sys.stderr, flush=True),
    "write": lambda: sys.stdout.flush(),
    "warning": lambda: warnings.warn("careful", UserWarning, stacklevel=1),
    "patterns": lambda: re.sub(r"(\d+)gk", r"\1", "12gk"),
    "json": lambda: json.loads(json.dumps(dataclasses.asdict(OPTIONS))),
    "copy": lambda: copy.deepcopy(OPTIONS).scale,
    "repr": lambda: repr(OPTIONS),
    "numpy": lambda: np.linalg.norm(np.linspace(0, 1, 5)) + scipy.special.erf(0.5) + scipy.stats.norm.ppf(0.9),
    "seeded": lambda: np.random.default_rng(0).random() + random.Random(0).random(),
    "paths": lambda: str(FOLDER / "a") + os.path.join("a", "b"),
    "signature": lambda: len(inspect.signature(Options).parameters),
    "typing": lambda: typing.cast(typing.Optional[int], isinstance(OPTIONS.names, typing.Sequence)),  # noqa: UP045
    "fractions": lambda: float(fractions.Fraction(1, 3) * 2),
    "hash": lambda: hashlib.sha256(b"a").hexdigest(),
    "class": lambda: dataclasses.make_dataclass("Made", ["a"])(1).a + typing.NamedTuple("Made", [("a", int)])(1).a,
    "buffer": lambda: io.StringIO("1").read(),
    "dates": lambda: datetime.timedelta(days=1).total_seconds(),
    "contexts": lambda: contextlib.ExitStack().enter_context(threading.Lock()),
}


@pytest.mark.filterwarnings("ignore:careful")
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_gives_no_warning_and_settles(name):
    function = gk.compile(lambda: ORDINARY[name]())
    results = [function() for _ in range(5)]
    assert results == [ORDINARY[name]()] * 5 and len(gk.debug.retrace_reasons(function)) <= 1


def test_writing_a_file_gives_no_warning(tmp_path):
    @gk.compile
    def function(x):
        with open(tmp_path / "log.txt", "a") as file:
            file.write("step\n")
            json.dump({"shape": x.shape}, file)
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder" / "more.txt").write_text("step")
        return x

    function(X)
    assert (tmp_path / "log.txt").read_text() == 'step\n{"shape": [2]}'


DIGEST, TEXT = hashlib.sha256(), io.StringIO("2")
UNCHECKED = {
    "clock": (lambda: time.time(), r"time.time\(\)"),
    "date": (lambda: datetime.datetime.now().year, r"datetime.now\(\)"),
    "lent": (lambda: next(iter(time.perf_counter, 0)), r"time.perf_counter\(\)"),
    "file": (lambda: len(pathlib.Path(__file__).read_text()), r"read\(\)"),
    "lines": (lambda: len(list(open(__file__))), "TextIOWrapper"),  # noqa: SIM115
    "exists": (lambda: os.path.exists("/"), r"os\.\w+\(\)"),
    "missing": (lambda: os.path.exists("no such file"), r"os\.\w+\(\)"),
    "array": (lambda: np.fromfile(__file__, np.uint8).size, r"fromfile\(\)"),
    "settings": (lambda: len(configparser.ConfigParser().read("no such file")), r"open\(\)"),
    "digest": (lambda: DIGEST.digest()[0], "DIGEST"),
    "text": (lambda: int(TEXT.getvalue()), "TEXT"),
    "context": (lambda: decimal.getcontext().prec, r"getcontext\(\)"),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", UNCHECKED)
def test_what_cannot_be_checked_gets_one_warning_that_names_it_and_the_line(name):
    (read, named), line = UNCHECKED[name], UNCHECKED[name][0].__code__.co_firstlineno
    function = gk.compile(lambda x: x * read())
    with pytest.warns(gk.UncheckedWarning, match=rf"test_unwatched.py:{line}: .*{named}") as caught:
        shapes = [function(gk.ones(size)).shape for size in (1, 1, 2)]
    assert shapes == [(1,), (1,), (2,)]
    assert [(w.filename, w.lineno) for w in caught if w.category is gk.UncheckedWarning] == [(__file__, line)]


def test_a_warning_that_is_an_error_changes_nothing_and_export_gives_it_too(tmp_path):
    count = gk.zeros(())
    function = lambda: count.add_(time.time() > 0)  # noqa: E731
    with pytest.raises(gk.UncheckedWarning):
        gk.compile(function)()
    with pytest.warns(gk.UncheckedWarning, match="time.time"):
        gk.aot.export(function, (), tmp_path / "clock.gk")
    assert count.item() == 0


def spawned(parent):
    return parent.spawn(1)[0].random()


DRAWS = {
    "spawn": (np.random.default_rng, spawned),
    "seeds": (lambda: np.random.SeedSequence(0), lambda seeds: np.random.default_rng(seeds.spawn(1)[0]).random()),
    "bits": (np.random.PCG64, lambda bits: np.random.Generator(bits).random()),
    "legacy": (np.random.RandomState, lambda state: state.rand()),
    "python": (random.Random, lambda generator: generator.gauss()),
    "lent": (random.Random, lambda generator: next(iter(generator.random, 2))),
    "scipy": (np.random.default_rng, lambda generator: scipy.stats.norm.rvs(random_state=generator)),
    "global": (int, lambda _: scipy.stats.norm.rvs()),
    "urandom": (int, lambda _: os.urandom(1)[0]),
    "uuid": (int, lambda _: uuid.uuid4().int % 7),
    "secrets": (int, lambda _: secrets.randbelow(7)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_that_would_repeat_is_refused_and_taken_back(name):
    make, draw = DRAWS[name]
    twin = copy.deepcopy(generator := make())
    with pytest.raises(gk.CompileError, match="every call would repeat that draw"):
        gk.compile(lambda x: x * draw(generator))(X)
    assert make is int or draw(generator) == draw(twin)


def test_a_generator_that_is_only_looked_at_is_checked():
    generator = np.random.default_rng(0)
    assert_follows(lambda x: x * (generator.bit_generator.state["state"]["state"] % 1009), generator.random)


def filled_queue():
    (made := queue.Queue()).put(1)
    return made


ITERATORS = {
    "list": (lambda: iter([1, 2]), next),
    "count": (lambda: itertools.count(1), lambda items: next(zip(items, "a", strict=False))[0]),
    "cycle": (lambda: itertools.cycle([1, 2]), lambda items: [n for n, _ in zip(items, "a", strict=False)][-1]),
    "generator": (lambda: (n for n in [1, 2]), lambda items: items.send(None)),
    "method": (lambda: itertools.count(1).__next__, lambda take: take()),
    "loader": (lambda: iter(gk.utils.data.DataLoader([1, 2], batch_size=None)), next),
    "queue": (filled_queue, lambda items: items.get()),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_from_outside_is_refused_before_it_loses_an_item(name):
    make, take = ITERATORS[name]
    items = make()
    with pytest.raises(gk.CompileError, match="only the first call would"):
        gk.compile(lambda x: x * take(items))(X)
    assert take(items) == 1


@pytest.mark.parametrize("make", [lambda: iter([1, 2]), itertools.count, lambda: (n for n in [1, 2])])
def test_an_iterator_that_native_code_advances_is_refused(make):
    streams = [make()]
    with pytest.raises(gk.CompileError, match="only the first call would"):
        gk.compile(lambda x: x * next(map(next, streams)))(X)


def test_an_iterator_that_is_written_in_python_is_followed():
    class Counter:
        position = 0

        def __next__(self):
            self.position += 1
            return self.position

    counter = Counter()
    function = gk.compile(lambda x: x * next(counter))
    assert [function(X)[0].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_array_that_shares_memory_with_a_written_tensor_is_warned_of(dynamic):
    def function(tensor, array):
        tensor.add_(1)
        return gk.tensor(array)

    tensor = gk.zeros(4)
    assert gk.compile(function, dynamic=dynamic)(tensor[:2], tensor.numpy()[2:]).tolist() == [0, 0]
    with pytest.warns(gk.UncheckedWarning, match="the array array shares memory with a tensor that is written here"):
        gk.compile(function, dynamic=dynamic)(tensor[:2], tensor.numpy()[1:])
