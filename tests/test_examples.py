"""The programs in examples/ run as written, and the pretrained ones agree with PyTorch."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradkiln as gk

EXAMPLES = Path(__file__).parents[1] / "examples"


def output(name, *args, cwd=None):
    command = [sys.executable, EXAMPLES / name, *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=cwd).stdout.splitlines()


def losses(lines):
    return [float(line.split()[-1]) for line in lines]


def assert_close(ours, theirs):
    assert np.linalg.norm(ours.numpy() - theirs.detach().numpy()) < 1e-4 * np.linalg.norm(theirs.detach().numpy())


@pytest.fixture
def hub():
    for name in ("huggingface_hub", "tokenizers", "PIL"):
        pytest.importorskip(name)


def test_the_mlp_learns():
    first, *_, last = losses(output("mlp.py"))
    assert last < first / 10


def test_training_resumed_in_a_new_process_gives_the_same_bits(tmp_path):
    whole = losses(output("train.py", "--checkpoint", "whole", cwd=tmp_path))
    assert len(whole) == 6 and whole[-1] < whole[0] / 2
    assert losses(output("train.py", "--epochs", "2", cwd=tmp_path) + output("train.py", cwd=tmp_path)) == whole


def test_generation_runs(hub):
    assert output("generate.py", "One, two, three,", "--tokens", "3") == ["One, two, three, four, five"]


def test_classification_runs(hub):
    chances = [float(line.partition("%")[0]) for line in output("classify.py")]
    assert len(chances) == 5 and chances == sorted(chances, reverse=True)


def test_cached_generation_gives_the_logits_of_transformers(hub):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    example, before = runpy.run_path(str(EXAMPLES / "generate.py")), gk.debug.counters()["traces"]
    model = example["pretrained"]()
    theirs = transformers.GPT2LMHeadModel.from_pretrained(example["REPOSITORY"])
    # The second prompt finds the cache full of the first.
    for prompt in ([464, 1266, 835, 284, 2193, 257, 3303], [15496, 11]):
        logits = gk.stack(list(example["continuation"](model, prompt, 20)))
        expected = theirs(torch.tensor([prompt + logits.argmax(1).tolist()])).logits[0, len(prompt) - 1 : -1]
        assert_close(logits, expected)
    assert gk.debug.counters()["traces"] - before == 1


def test_classification_gives_the_logits_of_pytorch(hub):
    torch = pytest.importorskip("torch")
    ours, theirs = runpy.run_path(str(EXAMPLES / "classify.py")), {"__name__": "with_pytorch"}
    source = (EXAMPLES / "classify.py").read_text(encoding="utf-8").replace("gradkiln", "torch")
    exec(source, theirs)
    model = theirs["ResNet18"]().eval()
    path = theirs["hf_hub_download"](theirs["REPOSITORY"], "model.safetensors")
    model.load_state_dict(pytest.importorskip("safetensors.torch").load_file(path))
    batch = ours["batch_of"](ours["Image"].effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50))
    assert_close(ours["pretrained"]()(batch), model(torch.tensor(batch.numpy())))
