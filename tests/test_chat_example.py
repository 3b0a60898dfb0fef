"""The example that talks in 4 bits, on a tiny random model: against transformers, and from C."""

import json
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from comparing import assert_same
from exporting import WIDEST

import gradkiln as gk

tokenizers, _ = pytest.importorskip("tokenizers"), pytest.importorskip("huggingface_hub")

CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
}
MESSAGES = "the cat sat on the mat\nwhy?\nis that a café hat?\n"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat.py"))


@pytest.fixture
def tiny(example, tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [MESSAGES, "system user assistant You are helpful"] * 2
    tokenizer.train_from_iterator(texts, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {**CONFIG, "vocab_size": tokenizer.get_vocab_size()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    state = example["Llama"](example["SimpleNamespace"](**config)).state_dict()
    # The model then says what depends on all that came before, in whole letters.
    is_text = gk.tensor([tokenizer.decode([token]).isalpha() for token in range(config["vocab_size"])])
    state["embed_tokens.weight"] *= gk.where(is_text, 0.05, 0.01)[:, None]
    gk.save({f"model.{name}": value for name, value in state.items()}, tmp_path / "model.safetensors")
    return str(tmp_path)


def test_the_cached_model_gives_the_logits_of_transformers(example, tiny, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, tokens = example["pretrained"](tiny), gk.randint(200, (7,))
    theirs = transformers.LlamaForCausalLM.from_pretrained(tiny)
    expected = theirs(torch.tensor([tokens.tolist()])).logits[0]
    assert_same([model(tokens[:4], 0), model(tokens[4:5], 4), model(tokens[5:], 5)], list(expected[[3, 4, 6]]))
    theirs.save_pretrained(tmp_path / "tuned")
    assert_same(example["pretrained"](str(tmp_path / "tuned"))(tokens, 0), expected[6])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_program_says_what_python_does(example, tiny, tmp_path, capsys):
    untidy = MESSAGES.replace("\n", " \r\n\r\n")
    example["talk"](tiny, untidy.splitlines(keepends=True), 6)
    replies = capsys.readouterr().out
    assert len(set(replies.split("\n"))) == 4
    example["export"](tiny, tmp_path / "smol", WIDEST)

    def chat(text):
        return subprocess.run(["./chat", "6"], input=text, cwd=tmp_path / "smol", capture_output=True, encoding="utf-8")

    assert chat(MESSAGES).stdout == chat(untidy).stdout == replies
    assert "outgrown" in chat("cat " * 1024).stderr
