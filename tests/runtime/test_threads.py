"""While one thread traces and compiles, another that shares nothing which is written goes on."""

import functools
import types

from comparing import assert_same
from threads import PATIENCE, Training, X, started, traces

import gradkiln as gk
from gradkiln._capture import compiled


def test_steps_and_first_calls_go_on_during_a_trace(pause):
    training, other = Training(), Training()
    training.step(X)
    with pause.during(lambda: gk.compile(lambda x: (other.model(x), pause.in_trace()))(X)):
        training.step(X)
        other.step(X)
    training.assert_as_after(2)


def test_steps_go_on_during_a_trace_that_has_written_other_objects(pause):
    training, other, log = Training(), Training(pause=pause.in_trace), []
    training.step(X)
    with pause.during(lambda: gk.compile(lambda: (log.append(1), other.model.eval(), other.step(X)))()):
        training.step(X)
        assert gk.compile(lambda x: x + 1)(X).tolist() == [2, 2]
    training.assert_as_after(2)
    assert log == [1] and not other.model.training


def test_steps_and_first_calls_go_on_during_the_passes(in_passes):
    training, other = Training(), Training()
    with in_passes.during(lambda: other.step(X)):
        training.step(X), training.step(X)
    training.assert_as_after(2)
    other.assert_as_after(1)


def test_a_model_trains_while_its_evaluation_is_traced(pause):
    training = Training()
    training.step(X)
    evaluate = gk.compile(gk.no_grad(lambda x: (training.model(x), pause.in_trace())[0]))
    with pause.during(lambda: evaluate(X)) as result:
        training.step(X)
    assert_same(result.result(), training.model(X).detach())
    assert gk.debug.retrace_reasons(evaluate) == []


def test_a_step_goes_on_while_a_new_shape_of_it_is_traced(pause):
    training = Training(pause=pause.in_trace)
    training.step(X)
    before = traces()
    with pause.during(lambda: training.step(gk.ones(3, 2))):
        training.step(X), training.step(X)
    training.assert_as_after(4)
    assert traces() == before + 1


def test_a_model_trains_while_it_is_exported(pause, tmp_path):
    training, path = Training(), tmp_path / "model.gk"
    training.step(X)
    with pause.during(lambda: gk.aot.export(lambda x: (training.model(x), pause.in_trace())[0], (X,), path)):
        training.step(X)
    assert_same(gk.aot.load(path)(X), training.model(X).detach())


def test_an_export_has_the_state_from_between_two_steps(in_passes, tmp_path):
    first, second, path = gk.zeros(2), gk.zeros(2), tmp_path / "model.gk"
    step = gk.compile(lambda: (first.add_(1), second.add_(1)))
    stepping = functools.cache(lambda: started(step).result(PATIENCE) and None)
    step()
    with in_passes.during(lambda: gk.aot.export(lambda x: (x + first + second, stepping())[0], (X,), path)):
        step()
    assert gk.aot.load(path)(X).tolist() == [5, 5]


def test_a_call_that_reads_another_place_of_a_written_object_goes_on(pause):
    state = types.SimpleNamespace(total=gk.zeros(2), last=None)
    step = gk.compile(lambda: state.total.add_(1))
    step()
    with pause.during(gk.compile(lambda: (setattr(state, "last", X + 1), pause.in_trace()))):
        step()
    assert state.total.tolist() == state.last.tolist() == [2, 2]


def test_a_model_trains_while_a_frozen_evaluation_of_it_is_compiled(monkeypatch):
    weights = gk.zeros(4)
    step = gk.compile(lambda: weights.add_(1))
    step()
    monkeypatch.setattr(compiled, "graph_listeners", [lambda *_: started(step).result(PATIENCE)])
    evaluate = gk.compile(lambda x: x * weights.sum(), freeze=True)
    # The first compile is overtaken by a step, and the second has the weights from before the next.
    assert evaluate(X).tolist() == [8, 8] and weights[0].item() == 3
    assert evaluate(X).tolist() == [12, 12] and weights[0].item() == 4
