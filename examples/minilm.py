"""Ships all-MiniLM-L6-v2, as `transformers` defines it, as a C library for sentences of any length.

`python examples/minilm.py` needs the `torch` extra, `transformers` and a C compiler. It builds the library and
`minilm.c` in a folder, which then needs no Python:

    cd minilm && ./similar "A cat sleeps." "A kitten naps." "Prices rose."
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    """Gives a sentence a vector of length 1: the mean over its tokens."""

    def __init__(self, repository=REPOSITORY):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(repository)
        self.eval()

    def forward(self, input_ids):
        """Return a row for each row of tokens."""
        return torch.nn.functional.normalize(self.encoder(input_ids).last_hidden_state.mean(1))


def build(repository, folder):
    """Compile the model as one would at a prompt, write its vocabulary, and link the C program."""
    tokens = f"i64[1,tokens=1..{AutoConfig.from_pretrained(repository).max_position_embeddings}]"
    command = ["gradkiln", "compile", f"{__file__}:Embedder({repository!r})", "--input", tokens]
    subprocess.run([sys.executable, "-m", *command, "--emit", "c", "--name", "minilm", "-o", folder], check=True)
    numbers = AutoTokenizer.from_pretrained(repository).get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(numbers, key=numbers.get)), "utf-8")
    sources = Path(__file__).with_suffix(".c"), folder / "minilm.o"
    subprocess.run(["cc", "-O2", "-I", folder, *sources, "-lm", "-pthread", "-o", folder / "similar"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=REPOSITORY, help="an uncased BERT, by name or folder; default: %(default)s")
    parser.add_argument("--folder", type=Path, default="minilm", help="default: %(default)s")
    options = parser.parse_args()
    build(options.model, options.folder)
