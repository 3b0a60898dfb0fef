"""The example that ships a Hugging Face model as a C library, on a tiny random model."""

import runpy
import shutil
import string
import subprocess
from pathlib import Path

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "minilm.py"
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "cat",
    "sleep",
    "##ing",
    ".",
    "'",
    *string.ascii_lowercase,
    "##s",
]
SENTENCES = ["A cat sleeps.", "", "The cat's  sleeping, CATS!", "a " * 22]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_program_gives_pytorchs_similarities(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=24, initializer_range=0.5, **sizes)
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})
    for part in transformers.BertModel(config), tokenizer:
        part.save_pretrained(tmp_path / "tiny")
    example = runpy.run_path(str(EXAMPLE))
    example["build"](str(tmp_path / "tiny"), tmp_path / "built")

    def similar(*sentences):
        return subprocess.run(["./similar", *sentences], cwd=tmp_path / "built", capture_output=True, text=True)

    model = example["Embedder"](tmp_path / "tiny")
    vectors = torch.cat([model(tokenizer(text, return_tensors="pt").input_ids) for text in SENTENCES])
    found = [float(line.split()[0]) for line in similar(*SENTENCES).stdout.splitlines()]
    assert found == pytest.approx((vectors[1:] @ vectors[0]).tolist(), abs=1e-5)
    assert "(tokens) to be from 1 to 24, but it is 25" in similar("a", "a " * 23).stderr
