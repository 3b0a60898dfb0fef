"""C programs give shapes with each call, get eager mode's results, and are told of every shape that cannot be."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from exporting import WIDEST, trainer
from toolchains import output, tool

import gradkiln as gk
from gradkiln.aot import Dim
from gradkiln.cli.main import main
from gradkiln.codegen.c.runtime import filled_template

STRICT = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
NAME = '*/ #error "??/" %n {} \\'


def floats(*shape):
    return (gk.arange(int(np.prod(shape))) % 11 / 8).view(shape)


def outer(a, b, skipped):
    product = a[:, None] * b
    return (product.softmax(1) + product.softmax(0)).narrow(1, skipped, b.shape[0] - skipped)


def pick(x, index):
    return x[index]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of a library, and the lines that the driver prints, by their first words."""
    cc, folder, t = tool("cc"), tmp_path_factory.mktemp("library"), trainer(lambda params: gk.optim.SGD(params, 0.1))
    batch = Dim("batch", min=2, max=40)
    entries = {
        "train": (t.train, (t.x, t.y), ({0: batch}, {0: batch})),
        "outer": (outer, (gk.zeros(4), gk.zeros(7), 2), ({0: Dim(NAME)}, {0: 2 * Dim("half") + 1}, Dim.DYNAMIC)),
        "pick": (pick, (gk.zeros(9), gk.tensor(0)), ({0: Dim.AUTO}, None)),
        "fixed": (gk.neg, gk.zeros(2)),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        gk.aot.export(entries, "model.gk", targets=WIDEST)
        assert main(["compile", "model.gk", "--emit", "c", "-o", ".", "--target", WIDEST]) == 0
        driver = Path(__file__).parents[1] / "support" / "shaped_driver.c"
        output(cc, *STRICT, *SANITIZERS, driver, "model.o", "-Wl,--wrap=mmap", "-lm", "-pthread", "-o", "driver")
        output(cc, *STRICT, *SANITIZERS, "main.c", "model.o", "-lm", "-pthread", "-o", "main")
        said = {}
        for line in output("./driver").splitlines():
            said.setdefault(line.split()[0], []).append(line.partition(" ")[2])
    return folder, said


def test_results_and_their_shapes_are_eager_modes(built):
    for line, (rows, columns, skipped) in zip(
        built[1]["="], [(0, 3, 0), (1, 1, 0), (19, 37, 4), (19, 37, 4), (3, 5, 5)], strict=True
    ):
        expected, numbers = outer(floats(rows), floats(columns), skipped), list(map(float, line.split()))
        assert numbers[:3] == [2, *expected.shape]
        np.testing.assert_allclose(numbers[3:], expected.flatten(), atol=1e-6)


def test_a_refused_step_writes_nothing(built):
    t = trainer(lambda params: gk.optim.SGD(params, 0.1))
    first, second, third = (t.train(floats(rows, 6), gk.arange(rows) % 3).item() for rows in (5, 33, 2))
    assert list(map(float, built[1]["loss"])) == pytest.approx([first, second, -1, -1, third], abs=1e-4)


def test_the_axes_are_described(built):
    folder, said = built
    assert said["axis"][:3] == [
        f"0 0 0 0 {1 << 40} 1 {NAME}",
        f"0 1 0 1 {(1 << 40) - 1} 2 2*half + 1",
        f"0 2 0 0 {1 << 40} 1 skipped",
    ]
    assert [line.split()[:3] for line in said["axis"][3:]] == [["1", "0", "0"], ["1", "0", "1"]]
    assert "x.shape[0] (batch) is from 2 to 40" in (folder / "model.h").read_text()


def test_c_and_python_refuse_in_the_same_words(built):
    folder, said = built
    program, labels = gk.aot.load(folder / "model.gk"), gk.zeros(41, dtype=gk.int64)
    for word, entry, args in (
        ("many", "train", (gk.zeros(41, 6), labels)),
        ("unequal", "train", (gk.zeros(5, 6), labels[:4])),
        ("even", "outer", (gk.zeros(3), gk.zeros(4), 0)),
        ("skipped", "outer", (gk.zeros(3), gk.zeros(5), 6)),
        ("large", "outer", (gk.zeros(1 << 20), gk.zeros((1 << 20) + 1), 0)),
    ):
        with pytest.raises(ValueError, match=f"^{entry}: {re.escape(said[word][0].removeprefix('1 '))}$"):
            program[entry](*args)
    with pytest.raises(IndexError, match="size 2") as caught:
        program["pick"](gk.zeros(2), gk.tensor(2))
    assert said["index"] == [f"6 {caught.value}"]
    assert said["even"] == ["1 expected b.shape[0] (2*half + 1) to be at least 1 in steps of 2, but it is 4"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("static", "0 success"),
        ("both", "0 success"),
        ("fixed", "1 expected input.shape[0] to be 2, but it is 3"),
        ("rank", f"1 'input' has rank 1, but got {2**64 - 1}"),
        ("null", "1 'fixed' takes 1 shapes, but got 0"),
        ("outputs", "1 'fixed' takes 1 outputs, but got 2"),
        ("nobody", "1 "),
        ("unshaped", "1 x.shape[0] varies in 'pick', so give the shapes to run_shaped"),
        ("bytes", "1 'output' takes 4 bytes, but got 8"),
        ("negative", f"1 expected a.shape[0] ({NAME}) to be at most {1 << 40}, but it is {2**64 - 1}"),
        ("wraps", "1 the arithmetic on sizes overflows, with a.shape[0]"),
        ("large", "1 a tensor may have at most 1 TiB, with a.shape[0]"),
        ("memory", "5 there is not enough memory for "),
    ],
)
def test_each_mistake_is_answered(built, word, message):
    assert built[1][word][0].startswith(message)


def test_the_arena_follows_the_sizes_and_can_be_reserved(built):
    said = built[1]
    mapped, later = map(int, said["reserved"][0].split())
    assert said["reserve"] == ["0 success"] and 1 <= mapped / (300 * 301 * 4) < 4 and later == 0
    assert len(said["growing"]) == 100 and 1 <= int(said["grown"][0]) <= 4


def test_the_example_program_takes_shapes(built):
    def ran(*arguments):
        command = ["./main", "model.safetensors", "outer", *arguments]
        return subprocess.run(
            command, cwd=built[0], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )

    floats(2).numpy().tofile(built[0] / "a.bin")
    head, _, numbers = ran("2:a.bin", "3:", "1:").stdout.partition(":")
    assert head == "output (float32 2x2)" and ran().stdout.startswith("output (float32 4x5):")
    np.testing.assert_allclose(np.float32(numbers.split()), outer(floats(2), gk.zeros(3), 1).flatten(), atol=1e-6)
    assert ran("2x2:").stderr == "outer: 'a' has rank 1, but got 2\n"
    assert ran("3:a.bin").stderr == "a.bin: is not of the input's size\n"
    assert ran("1x" * 65 + ":").stderr.endswith("is no shape\n")


def test_the_manuals_program_runs(run):
    page = (Path(__file__).parents[2] / "docs" / "shipping.md").read_text(encoding="utf-8")
    Path("manual.c").write_text(re.search(r"^```c\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1])
    entry = gk.nn.Linear(4, 3), gk.zeros(4, 4), ({0: Dim("rows")},)
    gk.aot.export({"predict": entry}, "model.gk", targets=WIDEST)
    assert run("compile", "model.gk", "--emit", "c", "-o", ".", "--target", WIDEST)[0] == 0
    output(tool("cc"), *STRICT, "manual.c", "model.o", "-lm", "-pthread", "-o", "manual")
    assert output("./manual") == "3 rows of 3\n"


def test_no_name_of_a_library_clashes_with_the_example_program():
    suffixes = set(re.findall(r"\bmodel(_\w+)", filled_template("header.h.in", "model")))
    code = re.sub(r'(?s)/\*.*?\*/|".*?"', "", filled_template("main.c.in", "model"))
    words = set(re.findall(r"\b(?!model_)\w+", code))
    assert "_shape" in suffixes and not [word for word in words if word.endswith(tuple(suffixes))]
