"""Talks with SmolLM2-135M-Instruct in 4 bits. Needs the `examples` extra.

python examples/chat.py                        # a message on each line of the input
python examples/chat.py --export smol          # builds a C library and chat.c, with a C compiler
cd smol && ./chat                              # the same talk, with no Python
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# chat.c has these too. The cache takes 46 kB of memory for each token of the context.
CONTEXT, LONGEST_REPLY = 1024, 256
OPENING = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def linear_layers(**sizes):
    """Return layers without a bias, each given by its numbers of inputs and outputs."""
    return nn.ModuleDict({name: nn.Linear(*pair, bias=False) for name, pair in sizes.items()})


class Block(nn.Module):
    """Attention over a cache, with rotary positions and shared heads, and then a gated feed-forward layer."""

    def __init__(self, config):
        super().__init__()
        width, inner, heads = config.hidden_size, config.intermediate_size, config.num_key_value_heads
        self.head_size = width // config.num_attention_heads
        shared, square = (width, heads * self.head_size), (width, width)
        self.input_layernorm = nn.RMSNorm(width, eps=config.rms_norm_eps)
        self.self_attn = linear_layers(q_proj=square, k_proj=shared, v_proj=shared, o_proj=square)
        self.post_attention_layernorm = nn.RMSNorm(width, eps=config.rms_norm_eps)
        self.mlp = linear_layers(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))
        for name in ("keys", "values"):
            self.register_buffer(name, gk.zeros(heads, CONTEXT, self.head_size), persistent=False)

    def forward(self, x, start, cos, sin, visible):
        """Cache the tokens' keys and values from `start` on, and attend to the visible ones."""
        end, attention, mlp = start + x.size(0), self.self_attn, self.mlp
        h, layers = self.input_layernorm(x), (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (layer(h).unflatten(1, (-1, self.head_size)).transpose(0, 1) for layer in layers)
        q, k = (gk.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        self.keys[:, start:end], self.values[:, start:end] = k, v
        attended = F.scaled_dot_product_attention(q, self.keys[:, :end], self.values[:, :end], visible, enable_gqa=True)
        x = x + attention.o_proj(attended.transpose(0, 1).flatten(1))
        h = self.post_attention_layernorm(x)
        return x + mlp.down_proj(F.silu(mlp.gate_proj(h)) * mlp.up_proj(h))


class Llama(nn.Module):
    """The decoder, for one sequence. Its table of embeddings also gives the logits."""

    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        half = self.layers[0].head_size // 2
        angles = np.outer(np.arange(CONTEXT), float(config.rope_theta) ** (-np.arange(half) / half))
        self.register_buffer("cos", gk.tensor(np.cos(angles)).float(), persistent=False)
        self.register_buffer("sin", gk.tensor(np.sin(angles)).float(), persistent=False)

    def states(self, tokens, start):
        """Return what the last block makes of the tokens, of which the first is at the position `start`."""
        end = start + tokens.size(0)
        x, visible = self.embed_tokens(tokens), gk.arange(end) <= gk.arange(start, end)[:, None]
        for block in self.layers:
            x = block(x, start, self.cos[start:end], self.sin[start:end], visible)
        return x

    def logits(self, x):
        """Return the scores of the tokens that may follow a state."""
        return F.linear(self.norm(x), self.embed_tokens.weight)

    def forward(self, tokens, start):
        """Return the logits that follow the last of the tokens."""
        return self.logits(self.states(tokens, start)[-1])


def fetch(repository, name):
    """Return the path of one of a model's files."""
    return Path(repository, name) if Path(repository).is_dir() else Path(hf_hub_download(repository, name))


def pretrained(repository):
    """Return the model in float32."""
    config = SimpleNamespace(**json.loads(fetch(repository, "config.json").read_bytes()))
    # transformers 5 saves these settings apart.
    vars(config).update(getattr(config, "rope_parameters", None) or {})
    is_scaled = getattr(config, "rope_scaling", None) or getattr(config, "rope_type", "default") != "default"
    if is_scaled or not getattr(config, "tie_word_embeddings", False):
        sys.exit(f"{repository} is not like SmolLM2, which ties its embeddings and does not scale its positions")
    model, state = Llama(config), gk.load(fetch(repository, "model.safetensors"))
    model.load_state_dict({key.removeprefix("model."): value for key, value in state.items()})
    return model.eval().requires_grad_(False)


def quantized(repository):
    """Return the model in 4 bits."""
    return gk.quantize(pretrained(repository), "int4", activations="int8")


def talk(repository, messages, longest_reply):
    """Print the likeliest reply to each message. The cache holds all that has been said."""
    tokenizer = Tokenizer.from_file(str(fetch(repository, "tokenizer.json")))
    model = gk.compile(quantized(repository), freeze=True, dynamic=True)
    start, stop, unread = 0, tokenizer.token_to_id("<|im_end|>"), tokenizer.encode(OPENING).ids
    for message in filter(None, (line.rstrip(" \t\r\n") for line in messages)):
        unread += tokenizer.encode(TURN.format(message)).ids
        stream = DecodeStream(skip_special_tokens=False)
        for _ in range(longest_reply):
            if start + len(unread) > CONTEXT:
                sys.exit(f"the talk has outgrown its {CONTEXT} tokens")
            token = model(gk.tensor(unread), start).argmax().item()
            start, unread = start + len(unread), [] if token == stop else [token]
            if token == stop:
                break
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print(flush=True)


def entry_points(repository):
    """Return what the library has: one function, for any tokens at any position."""
    sizes = {0: gk.aot.Dim("tokens", min=1, max=CONTEXT)}, gk.aot.Dim("start")
    return {"next": (quantized(repository), (gk.zeros(32, dtype=gk.int64), 64), sizes)}


def vocabulary(repository):
    """Return the bytes of each token in order, each after a byte that has their number."""
    # The tokenizer spells a byte as itself if that is printable, and otherwise as a letter from 256 on.
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spelled = {chr(n): n for n in plain} | {chr(256 + i): n for i, n in enumerate(sorted({*range(256)} - {*plain}))}
    numbers = Tokenizer.from_file(str(fetch(repository, "tokenizer.json"))).get_vocab()
    return b"".join(bytes([len(word), *map(spelled.get, word)]) for word in sorted(numbers, key=numbers.get))


def export(repository, folder, target=None):
    """Compile the model as one would at a prompt, write its vocabulary, and link the C program."""
    command = ["gradkiln", "compile", f"{__file__}:entry_points({repository!r})", "--freeze", "--emit", "c"]
    command += ["--target", target] if target else []
    subprocess.run([sys.executable, "-m", *command, "--name", "smol", "-o", folder], check=True)
    (folder / "vocabulary.bin").write_bytes(vocabulary(repository))
    sources = Path(__file__).with_suffix(".c"), folder / "smol.o"
    subprocess.run(["cc", "-O2", "-I", folder, *sources, "-lm", "-pthread", "-o", folder / "chat"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=REPOSITORY, help="a SmolLM2, by name or folder; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=LONGEST_REPLY, help="the longest reply; default: %(default)s")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="build the C program there, and do not talk")
    parser.add_argument("--target", metavar="CPU", help="of the export; default: all of this architecture")
    options = parser.parse_args()
    if options.export:
        export(options.model, options.export, options.target)
    else:
        if sys.stdin.isatty():
            print("Type a message. The first reply waits for the compiler, and Ctrl-D ends the talk.")
        talk(options.model, sys.stdin, options.tokens)
