"""Ranks sentences by how near they are to the first, with all-MiniLM-L6-v2 compiled from ONNX.

`python examples/embed.py "A cat sleeps." "A kitten naps." "Prices rose."` needs the `examples` extra. If there is no
artifact yet, it is compiled first, which needs the `onnx` extra too.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gradkiln as gk

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 512
SENTENCES = [
    "A man plays the guitar.",
    "The train leaves at noon.",
    "Someone is making music.",
    "A woman cuts an onion.",
]


def compile_model(artifact):
    """Download the model, and compile it for every length, as one would at a prompt."""
    sizes = ["--dim", "batch_size=1", "--dim", f"sequence_length=1..{MOST_TOKENS}"]
    command = ["gradkiln", "compile", hf_hub_download(REPOSITORY, "onnx/model.onnx"), *sizes, "-o", str(artifact)]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)


def embeddings(program, sentences):
    """Return a vector of length 1 for each sentence: the mean over its first `MOST_TOKENS` tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.no_padding()
    vectors = []
    for text in tokenizer.encode_batch(sentences):
        ids, mask, types = (np.array([row], np.int64) for row in (text.ids, text.attention_mask, text.type_ids))
        vectors.append(program(ids, mask, types)[0].mean(0))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--artifact", type=Path, default="minilm.gk", help="default: %(default)s")
    options = parser.parse_args()
    if len(options.sentences) < 2:
        parser.error("give a sentence, and at least one to compare it with")
    if not options.artifact.exists():
        compile_model(options.artifact)
    first, *others = embeddings(gk.aot.load(options.artifact), options.sentences)
    for nearness, sentence in sorted(zip(others @ first, options.sentences[1:], strict=True), reverse=True):
        print(f"{nearness:6.3f} {sentence}")
