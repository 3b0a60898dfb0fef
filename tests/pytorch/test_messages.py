"""Where gradkiln does not take one of PyTorch's objects, it says what that is and how to convert it."""

import runpy
import traceback
import warnings
from pathlib import Path

import layer_table
import op_table
import pytest
import samples

import gradkiln as gk

torch = pytest.importorskip("torch")


def is_explained(function, *args, **kwargs):
    """A call may work, as those do that only use methods which both libraries have."""
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*args, **kwargs)
    except Exception as error:
        if not (isinstance(error, TypeError) and "PyTorch" in str(error)):
            print(repr(error)[:100], traceback.extract_tb(error.__traceback__)[-1][:2])
            return False
    return True


def test_every_layer_and_loss_explains_a_pytorch_tensor_in_each_place():
    unexplained = set()
    for row in layer_table.ROWS:
        target = row.build(gk)
        kwargs = {key: layer_table.converted(gk, value, "float32") for key, value in row.kwargs.items()}
        for place in range(len(row.args)):
            args = [layer_table.converted(torch if i == place else gk, x, "float32") for i, x in enumerate(row.args)]
            if not is_explained(target, *args, **kwargs):
                unexplained.add(row.name)
    assert not unexplained


def test_every_op_explains_a_pytorch_tensor_in_each_place():
    unexplained = set()
    for case in op_table.CASES:
        sample = samples.sample(case, samples.SMALL, case.dtypes[0])
        # With one in the first place, most cases would call PyTorch's own method.
        for place in range(1, len(case.args)):
            args = sample.tensors(gk)
            args[place] = sample.tensors(torch)[place]
            if not is_explained(case.function, gk, *args):
                unexplained.add(case.name)
    assert not unexplained


THEIRS, OURS = torch.ones(2, 2), gk.ones(2, 2)
TENSOR, MODULE = r"a PyTorch tensor; copy it with gradkiln\.tensor", r"a PyTorch module; convert it with .*from_torch"
PARAMETER, DTYPE = "a PyTorch parameter; convert", "a PyTorch dtype; use gradkiln's"
MISTAKES = [
    (lambda: gk.exp(THEIRS), TENSOR),
    (lambda: gk.cat([OURS, THEIRS]), TENSOR),
    (lambda: gk.addmm(THEIRS, OURS, OURS), TENSOR),
    (lambda: gk.allclose(THEIRS, OURS), TENSOR),
    (lambda: OURS + THEIRS, TENSOR),
    (lambda: THEIRS + OURS, TENSOR),
    (lambda: THEIRS @ OURS, TENSOR),
    (lambda: THEIRS == OURS, TENSOR),
    (lambda: OURS[torch.tensor([1])], TENSOR),
    (lambda: OURS[torch.tensor(True)], TENSOR),
    (lambda: OURS.to(torch.float16), DTYPE),
    (lambda: gk.nn.Linear(2, 2, dtype=torch.float16), DTYPE),
    (lambda: gk.rand(2, generator=torch.Generator()), "a PyTorch generator"),
    (lambda: gk.nn.Parameter(THEIRS), TENSOR),
    (lambda: gk.nn.Sequential(torch.nn.ReLU()), MODULE),
    (lambda: gk.nn.Module().register_buffer("mask", THEIRS), TENSOR),
    (lambda: gk.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.1), PARAMETER),
    (lambda: gk.optim.lr_scheduler.StepLR(torch.optim.SGD([THEIRS], 0.1), 1), "a PyTorch optimizer"),
    (lambda: gk.compile(torch.nn.ReLU()), MODULE),
    (lambda: gk.compile(gk.nn.Linear(2, 2))(THEIRS), TENSOR),
    (lambda: gk.debug.compare(torch.nn.ReLU(), OURS), MODULE),
    (lambda: gk.debug.profile(gk.relu, THEIRS), TENSOR),
    (lambda: gk.debug.explain(torch.nn.ReLU()), MODULE),
    (lambda: torch.nn.Linear(2, 2)(OURS), "PyTorch's linear was given a gradkiln tensor; convert"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES)
def test_a_mistake_says_how_to_convert(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_save_refuses_and_writes_nothing(tmp_path):
    with pytest.raises(TypeError, match=rf"obj\['weight'\], which is {TENSOR}"):
        gk.save({"weight": THEIRS}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_an_attribute_that_would_not_be_trained_gets_a_warning():
    module = gk.nn.Module()
    with pytest.warns(UserWarning, match=f"leave out 'teacher', which is {MODULE}") as caught:
        module.teacher = torch.nn.ReLU()
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=PARAMETER):
        module.weight = torch.nn.Parameter(THEIRS)


def test_a_compiled_function_warns_that_it_cannot_follow_a_pytorch_tensor():
    with pytest.warns(gk.UncheckedWarning, match=f"x has state that Python cannot see, being {TENSOR}") as caught:
        assert gk.compile(lambda x: gk.tensor(x) * 2)(THEIRS).tolist() == [[2, 2]] * 2
    assert len(caught) == 1
    assert gk.compile(lambda batch: batch["ours"] * 2)({"ours": OURS, "theirs": THEIRS}).tolist() == [[2, 2]] * 2


def test_what_needs_no_conversion_works():
    assert OURS[torch.tensor(1)].shape == (2,)
    assert OURS.to(torch.device("cpu")) is OURS
    assert torch.zeros(gk.tensor(2)).shape == (2,)
    assert torch.equal(torch.tensor(OURS), THEIRS)


def test_a_pytorch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0+cpu"))
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.9 or newer .* this is 2\.8\.0"):
        runpy.run_path(Path(gk.__file__).parent / "_pytorch" / "reading" / "__init__.py")
