"""An exported training step continues as the JIT would, and its state can be read, replaced and saved."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from exporting import WIDEST, exported, trainer

import gradkiln as gk

CONTINUE = """
import json, sys, numpy as np, gradkiln as gk
program, x, y = gk.aot.load("model.gk"), np.load("x.npy"), np.load("y.npy")
losses = [program["train"](x, y).item() for _ in range(3)]
program.set_learning_rate(0.1)
program.save("model.gk")
program = gk.aot.load("model.gk")
losses += [program["train"](x, y).item() for _ in range(3)]
print(json.dumps([losses, program["predict"](x).tolist(), list(sys.modules)]))
"""


class Counting(gk.optim.Optimizer):
    """Counts its steps in a Python number, as hand-written optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @gk.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                param -= group["lr"] / math.sqrt(state["step"]) * param.grad


@pytest.fixture(autouse=True)
def one_target(monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", WIDEST)


@pytest.mark.parametrize("before", [0, 2], ids=["fresh", "mid-run"])
def test_a_new_process_continues_with_the_losses_of_the_jit(tmp_path, before):
    t = trainer()
    step = gk.compile(t.train)
    for _ in range(before):
        step(t.x, t.y)
    gk.aot.export(t.entries, tmp_path / "model.gk", targets=WIDEST)
    np.save(tmp_path / "x.npy", t.x.numpy()), np.save(tmp_path / "y.npy", t.y.numpy())
    losses, chances, modules = json.loads(subprocess.check_output([sys.executable, "-c", CONTINUE], cwd=tmp_path))
    expected = [step(t.x, t.y).item() for _ in range(3)]
    t.optimizer.param_groups[0]["lr"] = 0.1
    assert losses == expected + [step(t.x, t.y).item() for _ in range(3)]
    np.testing.assert_allclose(chances, t.predict(t.x).detach(), rtol=1e-5)
    compiler = "gradkiln.passes", "gradkiln.codegen", "networkx", "gradkiln._capture.recording.trace"
    assert "gradkiln.aot" in modules and not [name for name in modules if name.startswith(compiler)]


@pytest.mark.parametrize(
    ("make", "before"),
    [
        (lambda params: gk.optim.SGD(params, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1), 0),
        (lambda params: gk.optim.Adagrad(params, gk.tensor(0.1), lr_decay=0.1), 0),
        (Counting, 1),
    ],
)
def test_other_optimizers_continue(tmp_path, make, before):
    t = trainer(make)
    for _ in range(before):
        t.train(t.x, t.y)
    program = exported(tmp_path, t.train, (t.x, t.y))
    program.set_learning_rate(0.2)
    t.optimizer.param_groups[0]["lr"] = 0.2
    assert [program(t.x, t.y).item() for _ in range(4)] == pytest.approx(
        [t.train(t.x, t.y).item() for _ in range(4)], 1e-4
    )


def test_exporting_changes_nothing(tmp_path):
    t = trainer()
    weights, generator = {k: v.clone() for k, v in t.model.state_dict().items()}, gk.get_rng_state()
    exported(tmp_path, t.entries)
    assert all(weights[name].equal(value) for name, value in t.model.state_dict().items())
    assert generator.equal(gk.get_rng_state()) and not t.optimizer.state
    assert all(m.training for m in t.model.modules()) and all(p.grad is None for p in t.model.parameters())


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    gk.aot.export(trainer().entries, path := tmp_path_factory.mktemp("trainer") / "model.gk", targets=WIDEST)
    return path


def test_the_state_goes_to_a_module_and_back(artifact):
    t, program, before = trainer(), gk.aot.load(artifact), artifact.read_bytes()
    first, loss = program.state_dict(), program["train"](t.x, t.y)
    assert not t.model.load_state_dict(program.state_dict(), strict=False).missing_keys
    assert program["predict"](t.x).allclose(t.predict(t.x))
    assert first["optimizer.param_groups.0.lr"].item() == 0.01 and first["optimizer.state.0.bias.step"].item() == 0
    assert program["train"](t.x, t.y) != loss
    program.load_state_dict(first)
    assert program["train"](t.x, t.y) == loss == gk.aot.load(artifact)["train"](t.x, t.y)
    assert artifact.read_bytes() == before


def test_saved_state_resumes_and_other_programs_read_it(artifact, tmp_path):
    t, first, second = trainer(), gk.aot.load(artifact), gk.aot.load(artifact)
    first["train"](t.x, t.y)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "state")["4.weight"], first.state_dict()["4.weight"])
    assert first["train"](t.x, t.y) == second["train"](t.x, t.y)
    with pytest.raises(gk.aot.ArtifactError, match="not this program's state"):
        exported(tmp_path, gk.nn.Linear(6, 2), t.x).load_state(tmp_path / "state")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.bias": np.zeros(8)}, r"'0.bias' to be float32\[9\], but got float64\[8\]"),
        ({"generator": np.zeros(2)}, r"to be int64\[2\]"),
        ({"nothing": 1}, "no state"),
    ],
)
def test_bad_state_changes_nothing(artifact, change, message):
    program = gk.aot.load(artifact)
    with pytest.raises(RuntimeError, match=message):
        program.load_state_dict({"4.bias": gk.full((3,), 7.0), **change}, strict=False)
    with pytest.raises(RuntimeError, match="strict=False"):
        program.load_state_dict({"4.bias": gk.full((3,), 7.0)})
    assert (program.state_dict()["4.bias"] != 7).all()


def test_a_failed_check_changes_nothing(artifact):
    t, program = trainer(), gk.aot.load(artifact)
    before = program.state_dict()
    with pytest.raises(IndexError, match=r"7 .*exporting.py:\d+"):
        program["train"](t.x, gk.full_like(t.y, 7))
    assert all(before[name].equal(value) for name, value in program.state_dict().items())


def test_a_setting_that_python_decided_on_is_checked(artifact):
    t, program = trainer(), gk.aot.load(artifact)
    program.load_state_dict({"optimizer.param_groups.0.weight_decay": 0.5}, strict=False)
    t.optimizer.param_groups[0]["weight_decay"] = 0.5
    assert [program["train"](t.x, t.y).item() for _ in "ab"] == pytest.approx(
        [t.train(t.x, t.y).item() for _ in "ab"], 1e-4
    )
    program.load_state_dict({"optimizer.param_groups.0.weight_decay": 0}, strict=False)
    with pytest.raises(RuntimeError, match=r"weight_decay was 0.01"):
        program["train"](t.x, t.y)


def test_only_what_no_entry_point_writes_is_frozen(tmp_path):
    body, head, x = gk.nn.Linear(4, 4).requires_grad_(False), gk.nn.Linear(4, 1), gk.randn(5, 4)
    optimizer = gk.optim.SGD(head.parameters(), 0.1)

    def train(x):
        optimizer.zero_grad()
        head(body(x)).square().mean().backward()
        optimizer.step()

    program = exported(tmp_path, {"predict": (lambda x: head(body(x)), x), "train": (train, x)}, freeze=True)
    assert set(program.frozen) == {"body.weight", "body.bias"}
    assert [name for name in program.state_dict() if not name.startswith("optimizer")] == ["head.weight", "head.bias"]
    assert program["train"](x) is train(x) is None
    assert program["predict"](x).allclose(head(body(x)), atol=1e-6)
    with pytest.raises(RuntimeError, match=r"body.bias.* frozen"):
        program.load_state_dict({"body.bias": gk.zeros(4)}, strict=False)


def test_gradients_accumulate_between_entry_points(tmp_path):
    model, x = gk.nn.Linear(3, 1), gk.randn(4, 3)
    optimizer = gk.optim.SGD(model.parameters(), 0.1)

    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return model.weight + 0

    entries = {"add": (lambda x: model(x).square().sum().backward(), (x,)), "update": (update, ())}
    with pytest.raises(gk.CompileError, match=r"weight.grad is None before and a tensor f32\[1,3\] after"):
        exported(tmp_path, entries)
    entries["add"][0](x)
    program = exported(tmp_path, entries)
    program["add"](2 * x), entries["add"][0](2 * x)
    np.testing.assert_allclose(program["update"](), update().detach(), rtol=1e-5)


@pytest.mark.parametrize("toggles", [False, True])
def test_a_fresh_gan_trains(tmp_path, toggles):
    maker, judge, x = gk.nn.Linear(2, 2), gk.nn.Linear(2, 1), gk.randn(4, 2)
    optimizers = [gk.optim.Adam(module.parameters(), 0.1) for module in (maker, judge)]

    def step(optimizer, loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def make(x):
        judge.requires_grad_(not toggles)
        return step(optimizers[0], judge(maker(x)).square().mean())

    def tell(x):
        judge.requires_grad_(True)
        return step(optimizers[1], (judge(x) - judge(maker(x).detach())).square().mean() + judge(x).mean())

    program = exported(tmp_path, {"make": (make, x), "tell": (tell, x)})
    assert judge.weight.grad is None and judge.weight.requires_grad
    for function in (make, make, tell, make, tell, tell):
        assert program[function.__name__](x).allclose(function(x), atol=1e-5)
    (twin := gk.nn.Linear(2, 1)).load_state_dict(program.state_dict(within="judge"))
    assert twin.weight.allclose(judge.weight, atol=1e-5)


def test_an_entry_point_sees_the_state_that_a_later_one_creates(tmp_path):
    t = trainer(lambda params: gk.optim.SGD(params, 0.1, 0.9))

    def reset():
        for state in t.optimizer.state.values():
            state["momentum_buffer"].zero_()

    program = exported(tmp_path, {"reset": (reset, ()), "train": t.entries["train"]})
    program["train"](t.x, t.y), program["reset"]()
    assert not program.state_dict()["optimizer.state.4.bias.momentum_buffer"].any()


def test_rates_keep_the_numbers_of_their_groups_and_can_decay_in_the_step(tmp_path):
    idle, w = (gk.ones(1, requires_grad=True) for _ in "ab")
    optimizer = gk.optim.SGD([{"params": [idle]}, {"params": [w]}], 0.1)

    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        optimizer.param_groups[1]["lr"] *= 0.5
        return w + 0

    program = exported(tmp_path, step, ())
    program.set_learning_rate(2, group=1), program.set_learning_rate(9, group=0)
    assert [program().item() for _ in range(3)] == [-1, -2, -2.5]


def test_a_module_gives_its_state_dict_to_a_program_that_needs_only_a_part(tmp_path):
    t, criterion = trainer(), gk.nn.CrossEntropyLoss(gk.ones(3))
    model = t.model
    program = exported(tmp_path, lambda x, y: criterion(model.eval()(x), y), (t.x, t.y))
    t.train(t.x, t.y)
    program.load_state_dict(model.state_dict(), strict=False)
    assert program(t.x, t.y).allclose(criterion(model.eval()(t.x), t.y))
