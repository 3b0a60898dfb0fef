"""Races the model of examples/chat.py against llama.cpp in each precision, in speed, size and perplexity."""

import copy
import json
import math
import runpy
import statistics
import subprocess
import time
from pydoc_data.topics import topics
from typing import NamedTuple

from race import ROUNDS
from shipping import EXAMPLES

TOOLS = "llama-bench", "llama-quantize"
# For each precision: llama.cpp's name for it, and the arguments of `quantize`.
PRECISIONS = {
    "f32": ("F32", None),
    "bf16": ("BF16", {"scheme": "bf16"}),
    "int8": ("Q8_0", {"scheme": "int8", "activations": "int8"}),
    "int4": ("Q4_0", {"scheme": "int4", "activations": "int8"}),
}
PROMPT, DECODED = 128, 64
# Perplexity is over so many pieces of the text, of so many tokens.
PIECES, PIECE = 16, 256


class Figures(NamedTuple):
    """Tokens a second in reading a prompt and in decoding, the megabytes of the weights, and the perplexity."""

    prompt: float
    decoding: float
    size: float
    perplexity: float


def _pieces(tokenizer_path, text_path):
    from tokenizers import Tokenizer

    text = text_path.read_text("utf-8") if text_path else "\n".join(topics[name] for name in sorted(topics))
    tokens = Tokenizer.from_file(str(tokenizer_path)).encode(text).ids
    if len(tokens) < PIECES * PIECE:
        raise SystemExit(f"the text has {len(tokens):,} tokens, and needs {PIECES * PIECE:,}")
    return [tokens[start : start + PIECE] for start in range(0, len(tokens) - PIECE + 1, len(tokens) // PIECES)][
        :PIECES
    ]


def _perplexity(gk, model, pieces):
    @gk.compile(freeze=True)
    def loss(tokens):
        return gk.nn.functional.cross_entropy(model.logits(model.states(tokens[:-1], 0)), tokens[1:])

    return math.exp(statistics.fmean(loss(gk.tensor(piece)).item() for piece in pieces))


def _their_file(gk, model, config, kind, folder):
    """Have llama.cpp quantise a model. Return the file's path, and a copy of the model with the weights that it holds.

    The file has no vocabulary, and pairs its rotary channels in another order. Neither affects speed or rounding.
    """
    import gguf

    state, whole, narrow = model.state_dict(), folder / "whole.gguf", folder / "narrow.gguf"
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    keys = {name_map.get_name(f"model.{key}", (".weight",)): key for key in state}
    writer = gguf.GGUFWriter(whole, "llama")
    for setting, key in (
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("head_count", "num_attention_heads"),
        ("head_count_kv", "num_key_value_heads"),
        ("layer_norm_rms_eps", "rms_norm_eps"),
        ("vocab_size", "vocab_size"),
    ):
        getattr(writer, f"add_{setting}")(config[key])
    writer.add_tokenizer_model("none")
    for name, key in keys.items():
        writer.add_tensor(name, state[key].numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    subprocess.run(["llama-quantize", whole, narrow, kind], capture_output=True, check=True)
    widened, stored = copy.deepcopy(model), gguf.GGUFReader(narrow).tensors
    widened.load_state_dict({keys[t.name]: gk.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in stored})
    return narrow, widened


def _their_rates(path, threads):
    counts = "--n-prompt", str(PROMPT), "--n-gen", str(DECODED), "--threads", str(threads), "--repetitions", "1"
    command = ["llama-bench", "--model", path, *counts, "--n-gpu-layers", "0", "--output", "json"]
    reading, decoding = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return reading["avg_ts"], decoding["avg_ts"]


def _our_rates(gk, step, tokens):
    """As llama-bench does, start each test with an empty cache, and feed given tokens without sampling any."""
    rates = []
    for calls in ([tokens[:PROMPT]], [[token] for token in tokens[:DECODED]]):
        position, start = 0, time.perf_counter()
        for given in calls:
            step(gk.tensor(given), position)
            position += len(given)
        rates.append(position / (time.perf_counter() - start))
    return rates


def figures(precision, text_path, folder):
    """Return the `Figures` of llama.cpp, and then those of gradkiln."""
    import gradkiln as gk

    example, (kind, options) = runpy.run_path(str(EXAMPLES / "chat.py")), PRECISIONS[precision]
    repository, fetch = example["REPOSITORY"], example["fetch"]
    model, pieces = example["pretrained"](repository), _pieces(fetch(repository, "tokenizer.json"), text_path)
    config = json.loads(fetch(repository, "config.json").read_text("utf-8"))
    path, widened = _their_file(gk, model, config, kind, folder)
    model = gk.quantize(model, **options) if options else model
    sizes = path.stat().st_size, sum(tensor.numel() * tensor.element_size() for tensor in model.state_dict().values())
    perplexities = _perplexity(gk, widened, pieces), _perplexity(gk, model, pieces)

    step, rounds = gk.compile(model, freeze=True, dynamic=True), ([], [])
    _our_rates(gk, step, pieces[0])
    for _ in range(ROUNDS):
        rounds[0].append(_their_rates(path, gk.get_num_threads()))
        rounds[1].append(_our_rates(gk, step, pieces[0]))
    return [
        Figures(*map(statistics.median, zip(*rates, strict=True)), size / 1e6, perplexity)
        for rates, size, perplexity in zip(rounds, sizes, perplexities, strict=True)
    ]
