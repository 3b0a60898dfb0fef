"""What a compiled call returns and leaves behind, and what it refuses."""

import collections
import concurrent.futures
import copy
import dataclasses
import io
import pickle
import random
import threading

import numpy as np
import pytest
from comparing import assert_same
from ir_text import copies

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.codegen.loops.lowering import lower
from gradkiln.passes.pipeline import run_passes

Pair = collections.namedtuple("Pair", "first second")
LAST = None


@dataclasses.dataclass
class Report:
    value: object
    notes: list


def test_results_keep_their_structure_and_are_new_each_time():
    @gk.compile()
    def function(x, /, *rest, key):
        shared = [x + 1]
        return {"pair": Pair(x, shared), "report": Report(x.max(0), shared), "rest": rest, key: x.shape}

    x = gk.ones(2)
    first, second = function(x, 1, key="k"), function(x * 2, 1, key="k")
    assert first["pair"].first is x and first["pair"].second is first["report"].notes is not second["report"].notes
    assert second["report"].value.values.item() == 2 and first["report"].notes[0].tolist() == [2, 2]
    assert first["rest"] == (1,) and isinstance(first["k"], gk.Size)


def test_bindings_are_replayed_on_each_call():
    holder, table, slots, cell = Report(gk.zeros(1), []), {"t": gk.zeros(1)}, [gk.zeros(1)], gk.zeros(1)

    @gk.compile
    def function(x):
        global LAST
        nonlocal cell
        holder.value, table["t"], slots[0], cell, LAST = x + 1, x + 2, x + 3, cell + x, x + 4
        x.tag = "seen"

    for number in range(1, 5):
        function(x := gk.tensor([float(number)]))
        assert [t.item() for t in (holder.value, table["t"], slots[0], LAST)] == [number + k for k in (1, 2, 3, 4)]
        assert cell.item() == number * (number + 1) / 2 and x.tag == "seen"
    assert gk.debug.retrace_reasons(function) == []


def test_other_side_effects_happen_while_tracing_only(capsys):
    function = gk.compile(lambda x: print("tracing", x))
    for _ in range(3):
        function(gk.ones(2))
    assert capsys.readouterr().out == "tracing tensor(<traced f32[2]>)\n"


def test_a_compiled_module_acts_as_the_module():
    model = gk.nn.Sequential(gk.nn.Linear(2, 3), gk.nn.Dropout(1.0))
    compiled, x = gk.compile(model), gk.ones(1, 2)
    assert isinstance(compiled, gk.nn.Sequential) and compiled[0] is model[0] and repr(compiled) == repr(model)
    assert list(compiled.state_dict()) == ["0.weight", "0.bias"] and list(compiled.parameters()) == list(
        model.parameters()
    )
    assert not compiled(x).any()
    compiled.note = "shared"
    assert compiled.eval() is compiled and not model.training and model.note == "shared"
    runs = gk.debug.counters()["runs"]
    for twin in (
        compiled,
        compiled.forward,
        gk.compile(compiled),
        copy.deepcopy(compiled),
        pickle.loads(pickle.dumps(compiled)),
    ):
        assert_same(twin(x), model(x))
    assert gk.debug.counters()["runs"] == runs + 5


def test_a_method_can_be_decorated_and_calls_nest():
    class Scale(gk.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = gk.tensor(factor)

        @gk.compile
        def forward(self, x):
            return x * self.factor

    two, three, runs = Scale(2.0), Scale(3.0), gk.debug.counters()["runs"]
    assert [
        two(gk.ones(())).item(),
        three(gk.ones(())).item(),
        gk.compile(lambda x: two(three(x)))(gk.ones(())).item(),
    ] == [2, 3, 6]
    assert gk.debug.counters()["runs"] == runs + 3


def swallowing(x):
    try:
        return x.item()
    except RuntimeError:
        return 0


GENERATOR, ITEMS = np.random.default_rng(0), iter(range(9))
REFUSED = {
    "item": (lambda x: x.sum().item(), "return the tensor"),
    "branch": (lambda x: x if x.sum() > 0 else -x, "where"),
    "mask": (lambda x: x if len(x[x > 0]) else -x, "cond"),
    "size": (lambda x: [x] * x.argmax(), "give the tensor itself"),
    "numpy": (lambda x: np.asarray(x), "return the tensor"),
    "random": (lambda x: x * random.random(), "gradkiln.rand"),
    "np.random": (lambda x: x * np.random.rand(), "gradkiln.rand"),
    "generator": (lambda x: x * GENERATOR.normal(), "gradkiln.rand"),
    "entropy": (lambda x: x * np.random.default_rng().normal(), "gradkiln.rand"),
    "iterator": (lambda x: x * next(ITEMS), "outside"),
    "thread": (lambda x: threading.Thread(target=x.neg).start(), "outside"),
    "save": (lambda x: gk.save(x, io.BytesIO()), "outside"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_says_what_to_write_and_changes_nothing(name):
    (culprit, advice), model, log = REFUSED[name], gk.nn.Linear(2, 2), []
    optimizer, before = gk.optim.Adam(model.parameters()), (copy.deepcopy(model.state_dict()), random.getstate())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        model.last = x.add_(1)
        log.append(x)
        return culprit(x)

    with pytest.raises(gk.CompileError, match=rf"test_compile.py:{culprit.__code__.co_firstlineno}: .*{advice}"):
        gk.compile(step)(x := gk.ones(2))
    assert_same(model.state_dict(), before[0], exact=True)
    assert x.tolist() == [1, 1] and model.weight.grad is None and not hasattr(model, "last")
    assert not log and not optimizer.state and random.getstate() == before[1]


def test_an_iterator_that_is_left_alone_is_no_obstacle():
    holder = {"items": iter([1, 2]), "scale": 2}
    assert gk.compile(lambda x: x * holder["scale"])(gk.ones(1)).item() == 2 and list(holder["items"]) == [1, 2]


def test_a_returned_closure_sees_its_own_calls_tensors():
    def make(x):
        y = x * 2
        return lambda: y + 1

    compiled = gk.compile(make)
    assert [f().item() for f in [compiled(gk.tensor(value)) for value in (1.0, 2.0)]] == [3, 5]


def test_pending_calls_keep_their_own_context_and_hooks(jit):
    class Scale(gk.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    @jit
    def forward(w, factor):
        seen, y = [], Scale.apply(w, factor)
        y.register_hook(lambda grad: seen.append(grad * factor))
        return y.sum(), seen

    w = gk.ones(1, requires_grad=True)
    calls = [forward(w, gk.tensor(factor)) for factor in (2.0, 3.0)]
    assert [gk.autograd.grad(y, w)[0].item() for y, _ in calls] == [2, 3]
    assert [[grad.item() for grad in seen] for _, seen in calls] == [[2], [3]]


def test_a_first_call_that_fails_leaves_no_optimizer_state():
    model = gk.nn.Linear(2, 2)
    optimizer = gk.optim.Adam(model.parameters())

    @gk.compile
    def step(y):
        gk.nn.functional.cross_entropy(model(gk.ones(1, 2)), y).backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step(gk.tensor([2]))
    assert not optimizer.state
    step(gk.tensor([1]))
    assert optimizer.state[model.bias]["step"].item() == 1


def test_a_refusal_cannot_be_swallowed():
    with pytest.raises(gk.CompileError, match="item"):
        gk.compile(swallowing)(gk.ones(1))


def test_history_that_cannot_be_followed_is_refused_and_not_cut():
    w = gk.ones(2, requires_grad=True)
    with pytest.raises(gk.CompileError, match="computed outside"):
        gk.compile(lambda h: h.sum().backward())(w * 2)
    with pytest.raises(gk.CompileError, match="would flow through h"):
        gk.compile(lambda h: gk.autograd.grad((h * w).sum(), w))(w * 2)
    with pytest.raises(gk.CompileError, match="create_graph"):
        gk.autograd.grad(gk.compile(gk.exp)(w).sum(), w, create_graph=True)
    hidden, _ = gk.compile(lambda: (h := w.exp(), h.sum()))()
    with pytest.raises(RuntimeError, match="whole gradient"):
        hidden.retain_grad()
    assert w.grad is None


def test_a_traced_tensor_that_escapes_unseen_cannot_be_used():
    box = concurrent.futures.Future()
    with pytest.warns(gk.UncheckedWarning, match="box._state is changed by a library"):
        gk.compile(lambda x: box.set_result(x * 2))(gk.ones(1))
    with pytest.raises(gk.CompileError, match="made while tracing"):
        box.result() + 1
    with pytest.raises(gk.CompileError, match="cannot leave"):
        gk.compile(lambda x: (part for part in x))(gk.ones(1))


def test_read_only_memory_is_never_written():
    array, add = np.zeros(3, np.float32), gk.compile(lambda x: x.add_(1))
    add(gk.from_numpy(array))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        add(gk.from_numpy(array))
    assert array.tolist() == [1, 1, 1]


def plan(function, *args):
    return run_passes(capture_call(function, args).graph)


@pytest.mark.parametrize("make", [gk.optim.AdamW, lambda params: gk.optim.SGD(params, momentum=0.9)])
def test_an_optimizer_step_copies_nothing(make):
    model = gk.nn.Sequential(gk.nn.Linear(8, 16), gk.nn.ReLU(inplace=True), gk.nn.LayerNorm(16), gk.nn.Linear(16, 4))
    optimizer = make(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        gk.nn.functional.cross_entropy(model(x), y).backward()
        gk.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    graph = plan(step, gk.ones(5, 8), gk.zeros(5, dtype=gk.int64))
    assert len(graph.writes) >= 12 and copies(graph) == []


def test_relu_in_place_on_a_temporary_is_part_of_the_product():
    graph = plan(lambda x: (x @ x).relu_(), gk.ones(4, 4))
    assert copies(graph) == [] and len(graph.kernels()) == 1


CACHE_WRITES = {
    "slice": lambda cache, position, key: cache[0, :, 7:8].copy_(key),
    "index_copy_": lambda cache, position, key: cache[0].index_copy_(1, position, key),
    "index": lambda cache, position, key: cache[1].__setitem__((slice(None), position), key),
    "index of all": lambda cache, position, key: cache.__setitem__((0, slice(None), position), key),
    "transposed": lambda cache, position, key: cache[1].transpose(0, 1).index_add_(0, position, key.transpose(0, 1)),
    "scatter_": lambda cache, position, key: cache[0].scatter_(1, position.expand(4, 1, 8), key),
}


@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_cache_write_costs_its_slice(name):
    cache = gk.zeros(2, 4, 1000, 8)

    def decode(position, key):
        CACHE_WRITES[name](cache, position, key)
        return key @ cache[0].mT

    graph = plan(decode, gk.tensor([7]), gk.ones(4, 1, 8))
    target = next(iter(graph.writes)).buffer
    writers = [launch for launch in lower(graph) if any(v.buffer is target for n in launch.nodes for v in n.outputs)]
    assert copies(graph) == [] and [launch.kernel.domain.numel for launch in writers] == [4 * 8]
