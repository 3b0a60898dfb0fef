"""Branches, loops and sizes from data in artifacts and in C libraries."""

import contextlib
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from exporting import WIDEST, exported, resealed, trainer
from ir_text import graph_of
from toolchains import built_and_run, output, tool

import gradkiln as gk
from gradkiln import nn
from gradkiln.aot import _plan
from gradkiln.cli.main import main
from gradkiln.ir.interpreter import interpret
from gradkiln.runtime.artifact import container
from gradkiln.runtime.flow import Action

DRIVER = Path(__file__).parents[1] / "support" / "flow_driver.c"
LINKING = "model.o", "-I.", "-Wl,--wrap=mmap", "-lm", "-pthread"
WORDS, WIDTH, ROOM = 11, 8, 12
PROMPTS = [(gk.tensor([3, 1, 4, 1, 5][: 1 + stop % 5]), gk.tensor(stop)) for stop in range(WORDS)]


class Decoder(nn.Module):
    """One layer of attention. Its cache of keys and values is state."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(ROOM, WIDTH)
        self.mixer, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.register_buffer("cache", gk.zeros(ROOM, 2, WIDTH))
        self.register_buffer("calls", gk.tensor(0))

    def forward(self, token, place):
        x = self.words(token) + self.places(place)
        mixed = self.mixer(x).view(3, WIDTH)
        self.cache[place] = mixed[1:]
        scores = (self.cache[:, 0] @ mixed[0]).masked_fill(gk.arange(ROOM) > place, -np.inf)
        return self.head(x + scores.softmax(0) @ self.cache[:, 1]).argmax()

    @gk.no_grad()
    def generate(self, prompt, stop):
        def read(carry, token):
            return (self(token, carry[1]), carry[1] + 1), None

        def write(token, place):
            tokens[place] = token
            return self(token, place), place + 1

        self.calls += 1
        tokens = gk.zeros(ROOM, dtype=gk.int64)
        start, _ = gk.scan(read, (gk.tensor(0), gk.tensor(0)), prompt)
        _, end = gk.while_loop(lambda token, place: (token != stop) & (place < ROOM), write, start)
        return tokens[start[1] : end]

    @gk.no_grad()
    def generate_in_python(self, prompt, stop):
        tokens = prompt.tolist()
        for place in range(ROOM - 1):
            token = self(gk.tensor(tokens[place]), gk.tensor(place)).item()
            if place + 1 >= len(prompt):
                if token == stop:
                    break
                tokens.append(token)
        return tokens[len(prompt) :]


def ramps(count):
    ramp = gk.arange(count).cumsum(0).cumsum(0)
    totals = gk.scan(lambda _, k: ((), gk.arange(count // k).cumsum(0).sum()), (), gk.tensor([2, 1, 3]))[1]
    return ramp[:, None] * gk.tensor([1, -1]), totals


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The folder of an artifact, and the tokens that Python's own loop generates."""
    gk.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("flows"), Decoder()
    shapes = {0: gk.aot.Dim("length", min=1, max=ROOM)}, None
    entries = {"generate": (model.generate, PROMPTS[2], shapes), "ramps": (ramps, gk.tensor(4))}
    gk.aot.export(entries, folder / "model.gk", freeze=True, targets=[WIDEST, "aarch64"])
    expected = [model.generate_in_python(*prompt) for prompt in PROMPTS]
    # Some stop at once, some later, and some only when there is no more room.
    lengths = {
        len(tokens) + len(prompt) if tokens else 0 for tokens, (prompt, _) in zip(expected, PROMPTS, strict=True)
    }
    assert lengths > {0, ROOM}
    return folder, expected


def test_an_artifact_generates_up_to_its_stop_token(shipped):
    folder, expected = shipped
    program = gk.aot.load(folder / "model.gk")
    assert [program["generate"](*prompt).tolist() for prompt in PROMPTS] == expected
    before = program.state_dict()
    with pytest.raises(IndexError, match=r"99 .*test_flows\.py"):
        program["generate"](gk.tensor([2, 99]), gk.tensor(0))
    assert all(gk.equal(x, before[name]) for name, x in program.state_dict().items()) and before["calls"] == WORDS
    for count in map(gk.tensor, (3, 0, 2000, 1)):
        assert all(map(gk.equal, program["ramps"](count), ramps(count)))


def test_only_a_file_with_a_flow_is_of_version_3(shipped, tmp_path, capsys):
    gk.aot.load(shipped[0] / "model.gk").save(tmp_path / "saved.gk")
    exported(tmp_path, gk.neg, gk.zeros(2))
    assert [container.version_of(tmp_path / name) for name in ("saved.gk", "model.gk")] == [3, 2]
    assert b"flows" not in (plain := (tmp_path / "model.gk").read_bytes()) and b"from_data" not in plain
    assert main(["inspect", str(tmp_path / "saved.gk")]) == 0
    assert capsys.readouterr().out.count(", sized by the data") == 2


def test_an_exported_step_is_skipped_if_its_loss_is_not_finite(tmp_path):
    def guarded(t):
        def step(x):
            t.optimizer.zero_grad()
            (loss := t.model[0](x).square().mean()).backward()
            gk.cond(loss.isfinite(), t.optimizer.step, lambda: None)
            return loss

        return step

    program, eager = exported(tmp_path, guarded(t := trainer()), t.x), guarded(trainer())
    for x in (t.x * np.nan, t.x, t.x * np.inf, t.x, t.x):
        np.testing.assert_allclose(program(x), eager(x).detach(), rtol=1e-5)


def test_a_body_captures_the_constants_that_it_holds():
    graph = graph_of("""
        input %p: bool[]
        %y: f32[2] = cond(%p, carried=0, shapes=[[2]]) then {
          %a: f32[2] = constant(value=[1.0,2.0])
          return %a
        } otherwise {
          %b: f32[2] = constant(value=[3.0,4.0])
          return %b
        }
        return %y
    """)
    constants = _plan._Constants(())
    lifted = constants.lifted(graph, [])
    assert not any(node.op.is_constant for node in lifted.walk())
    assert [interpret(lifted, [np.array(p), *constants.arrays])[0].tolist() for p in (True, False)] == [[1, 2], [3, 4]]


def test_an_endless_loop_in_an_artifact_answers_ctrl_c(tmp_path):
    state = gk.tensor(0)
    program = exported(
        tmp_path, lambda x: gk.while_loop(lambda: state != x, lambda: (state.add_(2), ())[1], ()), state + 1
    )
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            program(np.array(1))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert program.state_dict()["state"] == 0
    program(np.array(8))
    assert program.state_dict()["state"] == 8


def changing(action, field, value):
    """Return what changes one field of the first command with an action."""

    def change(entry):
        next(command for command in entry["flows"][WIDEST][0] if command[0] == action)[field] = value

    return change


@pytest.mark.parametrize(
    "change",
    [
        *(
            changing(action, 1, number)
            for action in Action
            if action.name not in ("EXCHANGE", "TRIP_BACKWARD")
            for number in (-1, 9999)
        ),
        *(changing(action, 1, 0) for action in (Action.ROW, Action.READ, Action.ALLOCATE)),
        *(changing(Action.BRANCH, field, value) for field in (2, 3, 4) for value in (-9999, 1 << 62)),
        changing(Action.RUN, 0, Action.EXCHANGE),
        changing(Action.RUN, 0, 99),
        changing(Action.FIT, 4, 9999),
        changing(Action.ROW, 0, Action.JUMP),
        lambda e: e["flows"][WIDEST].__setitem__(1, 1 << 40),
        lambda e: e["flows"][WIDEST].__setitem__(1, 0),
        lambda e: e["flows"][WIDEST].__setitem__(2, 9999),
        lambda e: e["flows"].pop(WIDEST),
        lambda e: e.pop("flows"),
        lambda e: e["outputs"][0]["axes"][0].pop("from_data"),
        lambda e: e["inputs"][0]["axes"][0].update(from_data=True),
    ],
)
def test_a_flow_is_not_trusted(shipped, change):
    folder = shipped[0]
    resealed(folder, lambda manifest: change(manifest["entries"][0]), folder / "model.gk")
    with pytest.raises(gk.aot.ArtifactError, match="its manifest is damaged"):
        gk.aot.load(folder / "new")


def by_first_word(text):
    said = {}
    for line in text.splitlines():
        said.setdefault(line.split()[0], []).append(line.partition(" ")[2])
    return said


def spelled(*tensors):
    return [" ".join(map(str, [*x.shape, ":", *x.flatten().tolist()])) for x in map(gk.as_tensor, tensors)]


@pytest.fixture(scope="module")
def said(shipped):
    cc, flags = tool("cc"), ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsanitize=address,undefined")
    with contextlib.chdir(shipped[0]):
        assert main(["compile", "model.gk", "--emit", "c", "-o", ".", "--target", WIDEST]) == 0
        output(cc, *flags, DRIVER, *LINKING, "-o", "driver")
        output(cc, "main.c", "model.o", "-lm", "-pthread", "-o", "main")
        np.array(2).tofile("two")
        return by_first_word(output("./driver") + output("./main", "model.safetensors", "ramps", "two"))


def test_a_whole_greedy_decoding_loop_is_one_call_of_a_c_library(shipped, said):
    assert said["generated"][:WORDS] == spelled(*shipped[1])
    assert said["generated"][WORDS].startswith("6 index 99 ") and said["calls"] == [str(WORDS)]


def test_c_learns_the_size_of_an_output_and_gets_its_elements(said):
    assert said["foreseen"] == ["1 2 0 24"] and said["mappings"] == ["0"]
    assert said["ramps"] == [line for count in (3, 0, 2000, 1, 3) for line in spelled(*ramps(gk.tensor(count)))]
    assert said["output.0"] == ["(int64 2x2): 0 0 1 -1"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("early", "1 there are outputs only after a run that has succeeded"),
        ("failed", "1 there are outputs only after a run that has succeeded"),
        ("beyond", "1 'ramps' has no output 2"),
        ("held", "1 'count' lies in an earlier output that the instance holds; copy it"),
        ("negative", "6 "),
        ("large", "5 there is not enough memory for "),
        ("huge", "6 a tensor may have at most 1 TiB"),
    ],
)
def test_c_is_told_what_went_wrong(said, word, message):
    assert said[word][0].startswith(message)


def test_aarch64_follows_the_same_commands(shipped, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["compile", str(shipped[0] / "model.gk"), "--emit", "c", "-o", ".", "--target", "aarch64"]) == 0
    theirs = by_first_word(built_and_run("aarch64", DRIVER, *LINKING))
    assert theirs["generated"] == said["generated"] and theirs["ramps"] == said["ramps"]


def test_the_manuals_program_runs(run):
    page = (Path(__file__).parents[2] / "docs" / "shipping.md").read_text(encoding="utf-8")
    python, c = (
        re.search(rf"^```\w+\n([^`]*{word}[^`]*)^```", page, re.MULTILINE)[1] for word in ("def follow", "last_out")
    )
    exec(python, {"gk": gk, "np": np})
    Path("manual.c").write_text(c)
    assert run("compile", "follow.gk", "--emit", "c", "-o", ".", "--target", WIDEST)[0] == 0
    output(tool("cc"), "-Wall", "-Werror", "manual.c", "model.o", "-lm", "-pthread", "-o", "manual")
    assert output("./manual") == "3 2 1 "
