"""C programs use exported libraries: on this machine, and on other processors under qemu-user."""

import ctypes
import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xxhash
from drafts import make_look_alikes
from exporting import WIDEST, exported, trainer
from toolchains import output, tool

import gradkiln as gk
from gradkiln import nn
from gradkiln.cli.main import main
from gradkiln.codegen.c import library
from gradkiln.codegen.c.runtime import runtime_sources
from gradkiln.codegen.cc.driver import compile_c
from gradkiln.codegen.cpu.target import emit_object, host_target
from gradkiln.runtime.artifact.contents import read_artifact
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.targets import host_architecture

STRICT = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."


def emit(*options):
    assert main(["compile", "model.gk", "--emit", "c", "-o", ".", *options]) == 0


def printed(text):
    return [float(word) for word in text.partition(":")[2].split()]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("before", [0, 2], ids=["fresh", "mid-run"])
def test_c_continues_with_the_losses_of_the_jit(tmp_path, monkeypatch, before):
    monkeypatch.setenv("GRADKILN_TARGET", WIDEST)
    cc, t = tool("cc"), trainer()
    step = gk.compile(t.train)
    for _ in range(before):
        step(t.x, t.y)
    program = exported(tmp_path, t.entries)
    emit("--target", WIDEST)
    t.x.numpy().tofile("x.bin"), t.y.numpy().tofile("y.bin")
    weights = Path("model.safetensors").read_bytes()
    Path("altered.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    program["train"](t.x, t.y)
    program.save_state("from-python")
    Path("private").touch(0o600), Path("from-c").symlink_to("private"), os.mkfifo("pipe")
    driver = Path(__file__).parents[1] / "support" / "driver.c"
    linking = ["model.o", "-lm"] if before else ["-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    output(cc, *STRICT, driver, *linking, "-pthread", "-o", "driver")
    lines = [line.split(" ", 1) for line in output("./driver").splitlines()]

    expected = [step(t.x, t.y).item() for _ in range(3)]
    t.optimizer.param_groups[0]["lr"] = 0.1
    expected += [step(t.x, t.y).item() for _ in range(3)]
    assert [float(rest) for word, rest in lines if word == "loss"] == [*expected, expected[1]]
    said = dict(lines)
    assert float(said["resumed"]) == before + 1 and list(map(float, said["together"].split())) == [expected[1]] * 2
    assert [said[word][0] for word in ("missing", "foreign", "altered", "threads", "weights", "folder")] == [*"233132"]
    assert said["entry"] == "1 there is no entry point '%s'" and said["name"].endswith("state 'nothing'")
    assert said["count"] == "1 'predict' takes 1 outputs, but got 0"
    assert said["size"] == "1 'x' takes 192 bytes, but got 4"
    assert said["overlap"] == "1 'output' is written, and must not overlap 'x'"
    assert said["label"].startswith("6 ") and "42" in said["label"] and "exporting.py:" in said["label"]
    assert said["pipe"][0] == "2" and Path("pipe").is_fifo() and Path("private").stat().st_mode & 0o777 == 0o600
    program.load_state("private")
    assert program["train"](t.x, t.y).item() == expected[3] and Path("model.safetensors").read_bytes() == weights


def test_an_aarch64_library_runs_under_qemu(tmp_path):
    cc, qemu = tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")
    layers = nn.Conv2d(3, 20, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(720, 70), nn.Tanh()
    model, x = nn.Sequential(*layers), gk.randn(9, 3, 12, 12)
    mixer = gk.randn(9 * 70, 8)
    gk.aot.export(lambda x: model(x).flatten() @ mixer, x, "model.gk", freeze=True, targets=["aarch64"])
    assert sum(step.parts > 1 for step in read_artifact(Path("model.gk")).manifest.entries[0].steps["aarch64"]) >= 2
    emit("--target", "aarch64")
    x.numpy().tofile("x.bin")
    Path("main.c").write_text(Path("main.c").read_text().replace("argv[1], 0,", "argv[1], 3,"))
    output(cc, *STRICT, "-static", "main.c", "model.o", "-lm", "-pthread", "-o", "main")
    done = subprocess.run(
        [qemu, "-strace", "./main", "model.safetensors", "main", "x.bin"], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("clone(") >= 2 and Path("libmodel.so").exists()
    np.testing.assert_allclose(printed(done.stdout), (model(x).flatten() @ mixer).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(host_architecture() != "x86_64", reason="it builds an x86 program with the host's compiler")
def test_a_library_chooses_what_the_processor_runs():
    cc, qemu, model = tool("cc"), tool("qemu-x86_64"), nn.Linear(40, 8)
    gk.aot.export(model, gk.zeros(5, 40), "model.gk", targets=WIDEST)
    emit()
    Path("which.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main() { return printf("%s", model_target()) < 0; }'
    )
    for name in ("main", "which"):
        output(cc, f"{name}.c", "model.o", "-lm", "-pthread", "-o", name)
    assert output("./which") == WIDEST
    for cpu, target in (("Nehalem", "x86-64-v2"), ("SandyBridge", "x86-64-v2"), ("Haswell", "x86-64-v3")):
        assert output(qemu, "-cpu", cpu, "./which") == target
        assert printed(output(qemu, "-cpu", cpu, "./main", "model.safetensors")) == pytest.approx(model.bias.tolist())
    done = subprocess.run([qemu, "-cpu", "core2duo", "./main", "model.safetensors"], capture_output=True, text=True)
    assert done.returncode == 1 and "runs none of the library's targets" in done.stderr


def test_names_stay_data():
    cc, name, model = tool("cc"), '../*/ #error "??/" %n \\ é', nn.Module()
    model.register_buffer("*/\n#error \0", gk.full((2,), 3.0))
    gk.aot.export({name: (lambda: {name: next(model.buffers()) * 2}, ())}, "model.gk", targets=WIDEST)
    emit("--target", WIDEST, "--name", "net")
    assert sorted(path.name for path in Path().iterdir()) == [
        "libnet.so",
        "main.c",
        "model.gk",
        "net.h",
        "net.o",
        "net.safetensors",
    ]
    output(cc, *STRICT, "main.c", "net.o", "-lm", "-pthread", "-o", "main")
    assert output("./main", "net.safetensors", name) == f"output.{name} (float32): 6 6\n"


def instance_of(function, example):
    """Return a library that is loaded into this process, and an instance."""
    tool("cc")
    gk.aot.export(function, example, "model.gk", targets=WIDEST)
    emit("--target", WIDEST)
    shared, instance = ctypes.CDLL(os.path.abspath("libmodel.so"), use_errno=True), ctypes.c_void_p()
    assert shared.model_create(b"model.safetensors", 1, ctypes.byref(instance)) == 0
    return shared, instance


def test_state_of_zeros_takes_no_room_and_is_saved_as_any_other():
    model = nn.ParameterDict(
        {"odd": gk.zeros(20001), "step": gk.ones(3), "even": gk.zeros(1 << 15), "lines": gk.ones(16)}
    )
    model.requires_grad_(False)
    shared, instance = instance_of(lambda x: sum(w.add_(x).sum() for w in model.values()), gk.zeros(()))
    assert Path("model.safetensors").stat().st_size < 1000

    def run():
        x, total = np.float32([1]), np.float32([0])
        inputs, outputs = ((ctypes.c_size_t * 2)(array.ctypes.data, 4) for array in (x, total))
        assert shared.model_run(instance, None, inputs, ctypes.c_size_t(1), outputs, ctypes.c_size_t(1)) == 0
        return total.item()

    program, count = gk.aot.load("model.gk"), sum(w.numel() for w in model.values())
    assert run() == program(1.0).item() == 19 + count
    program.save_state("from-python")
    assert shared.model_save_state(instance, b"from-c") == 0
    assert Path("from-c").read_bytes() == Path("from-python").read_bytes()
    assert (
        run() == 19 + 2 * count and shared.model_load_state(instance, b"from-python") == 0 and run() == 19 + 2 * count
    )
    shared.model_destroy(instance)


def test_a_file_name_in_a_message_stays_text():
    function = eval(compile("lambda index: index[index]", os.fsdecode(b"{} %s %1$n \xe9.py"), "eval"))
    shared, instance = instance_of(function, gk.tensor([0]))
    index, result = np.int64([42]), np.int64([0])
    inputs, outputs = ((ctypes.c_size_t * 2)(array.ctypes.data, 8) for array in (index, result))
    status = shared.model_run(instance, None, inputs, ctypes.c_size_t(1), outputs, ctypes.c_size_t(1))
    shared.model_message.restype = ctypes.c_char_p
    with pytest.raises(IndexError, match=r"^index 42 .*\{\} %s %1\$n \\udce9\.py:1\)$") as raised:
        gk.aot.load("model.gk")(index)
    assert shared.model_message(instance, status).decode() == str(raised.value)
    shared.model_destroy(instance)


def test_every_null_and_every_overlap_is_answered():
    model = nn.Linear(2, 2)
    shared, instance = instance_of(lambda x, y: (model(x.add_(y)), y * 2), (gk.zeros(2), gk.zeros(2)))
    shared.model_message.restype, shared.model_state_at.restype = ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p)
    size, memory = ctypes.c_size_t, np.zeros(8, np.float32)
    a, b, c, d = (memory.ctypes.data + 8 * number for number in range(4))

    def said(status):
        return f"{status} {shared.model_message(instance, status).decode()}"

    def run(inputs, outputs, entry=None):
        arrays = [x and (size * 4)(*(word for address in x for word in (address, 8))) for x in (inputs, outputs)]
        return said(shared.model_run(instance, entry, arrays[0], size(2), arrays[1], size(2)))

    assert run([a, b], [c, d]) == run([a, b], [c, d], b"main") == "0 success"
    assert run(None, [c, d]) == "1 'main' takes 2 inputs, but got 0"
    assert run([a, 0], [c, d]) == "1 the data of 'y' is null"
    assert run([a, b], [c, c + 7]) == "1 'output.0' is written, and must not overlap 'output.1'"
    assert run([a, d - 1], [b, d + 6]) == "1 'output.1' is written, and must not overlap 'y'"
    assert run([a, a], [c, d]) == "1 'x' is written, and must not overlap 'y'"
    name, data = shared.model_state_at(size(0))[0], ctypes.c_void_p(a)
    assert not shared.model_state_at(size(2)) and not shared.model_state_at(size(-1))
    for copy in (shared.model_get_state, shared.model_set_state):
        assert said(copy(instance, None, data, size(8))) == "1 the name of the unfrozen state is null"
        assert said(copy(instance, name, data, size(-1))).endswith(f" bytes, but got {2**64 - 1}")
        assert copy(None, name, data, size(8)) == 1
    for use_file in (shared.model_save_state, shared.model_load_state):
        assert said(use_file(instance, None)).startswith("1 an argument is null") and use_file(None, b"state") == 1
    assert said(-1) == "-1 an unknown status" and said(7) == "7 an unknown status"
    other = ctypes.c_void_p(1)
    assert shared.model_create(b"model.safetensors", 1, None) == shared.model_run(None, None, None, 0, None, 0) == 1
    assert shared.model_create(b"model.safetensors", 1025, ctypes.byref(other)) == 1 and not other
    assert shared.model_create(None, 1, ctypes.byref(other)) == 1
    shared.model_destroy(None), shared.model_destroy(instance)


def test_a_library_shows_only_the_functions_of_its_header():
    name = "choose"  # the runtime has a choose_target of its own
    gk.aot.export(gk.neg, gk.zeros(2), "model.gk", targets=WIDEST)
    emit("--target", WIDEST, "--name", name)
    shown = output(tool("nm"), "--extern-only", "--defined-only", "--format=just-symbols", f"{name}.o").split()
    functions = "axis_at create destroy entry_at get_state last_output load_state message output_shapes reserve run"
    functions += " run_shaped save_state set_state state_at target"
    assert sorted(shown) == [f"{name}_{function}" for function in functions.split()]
    output(tool("cc"), *STRICT, "main.c", f"{name}.o", "-lm", "-pthread", "-o", "main")
    assert printed(output("./main", f"{name}.safetensors")) == [0, 0]


def test_c_leaves_alone_what_only_looks_like_a_draft():
    shared, instance = instance_of(nn.Linear(4, 4), gk.zeros(4))
    os.mkdir("saves")
    names = make_look_alikes(Path("saves"))
    assert shared.model_save_state(instance, b"saves/state") == 0 and set(os.listdir("saves")) == {*names, "state"}
    shared.model_destroy(instance)


def test_c_and_python_remove_abandoned_drafts_and_no_live_one():
    shared, instance = instance_of(nn.Linear(40, 40), gk.zeros(40))
    os.mkdir("saves")

    def killed_in_c():
        script = (
            "import ctypes, resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
            "c, instance = ctypes.CDLL('./libmodel.so'), ctypes.c_void_p()\n"
            "c.model_create(b'model.safetensors', 1, ctypes.byref(instance))\n"
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))\n"
            "c.model_save_state(instance, b'saves/killed')"
        )
        assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
        assert len(list(Path("saves").glob(".*"))) == 2

    def save_in_c(_):
        return shared.model_save_state(instance, b"saves/state")

    killed_in_c()
    assert save_in_c(0) == 0 and os.listdir("saves") == ["state"]
    killed_in_c()
    gk.save(1, "saves/state")
    assert os.listdir("saves") == ["state"]
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(save_in_c, range(100))
        for _ in range(30):
            gk.save(1, "saves/state")
    assert set(statuses) == {0} and os.listdir("saves") == ["state"]
    assert shared.model_save_state(instance, b"saves/" + b"n" * 256) == 2 and ctypes.get_errno() == errno.ENAMETOOLONG
    assert shared.model_save_state(instance, b"n" * 255) == 0 and os.listdir("saves") == ["state"]
    shared.model_destroy(instance)


def test_without_a_linker_there_is_still_an_object_file(monkeypatch, capsys):
    monkeypatch.setattr(library.shutil, "which", lambda name: None)
    gk.aot.export(gk.neg, gk.zeros(2), "model.gk", targets=WIDEST)
    emit("--target", WIDEST)
    assert "no linker" in capsys.readouterr().out and Path("model.o").exists() and not Path("libmodel.so").exists()


def test_the_checksum_is_xxh64():
    sources = {name: text for name, text in runtime_sources().items() if name.startswith("xxh64")}
    text = compile_c(sources, host_architecture(), {"xxh64_digits": "checksum"})
    loaded = load_object(emit_object(text, host_target()), ["checksum"])
    word, chars, digits = ctypes.c_uint64, ctypes.c_char_p, ctypes.create_string_buffer(17)
    checksum = ctypes.CFUNCTYPE(None, chars, word, word, chars)(loaded["checksum"])
    for size in (*range(100), 4099):
        checksum(data := np.random.default_rng(size).bytes(size), size, 2**64 - 1 - size, digits)
        assert digits.value.decode() == xxhash.xxh64_hexdigest(data, 2**64 - 1 - size)


def test_the_example_prints_every_dtype(tmp_path):
    cc, x = tool("cc"), gk.tensor([0, 1, -2.7, 101, 3e-6, 1e-39, 7e4, -gk.inf])
    floats = gk.float16, gk.bfloat16, gk.float32, gk.float64
    integers = gk.bool, gk.uint8, gk.int8, gk.int16, gk.int32, gk.int64

    def convert(x):
        return [x.to(dtype) for dtype in floats] + [x[:4].long().to(dtype) for dtype in integers]

    exported(tmp_path, convert, (x,))
    emit("--target", WIDEST)
    x.numpy().tofile("x.bin")
    output(cc, *STRICT, "main.c", "model.o", "-lm", "-pthread", "-o", "main")
    for line, want in zip(output("./main", "model.safetensors", "main", "x.bin").splitlines(), convert(x), strict=True):
        assert gk.tensor(printed(line), dtype=gk.float64).to(want.dtype).tolist() == want.tolist()
