"""Continues a text with distilgpt2: `python examples/generate.py "Once upon a time"`. Needs the `examples` extra.

Keys and values are cached in place, and the number of tokens and their position are symbolic, so one program
serves the prompt and every new token.
"""

import argparse

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn

REPOSITORY = "distilbert/distilgpt2"
VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 6


class Affine(nn.Module):
    """A linear layer whose weight is stored as GPT-2 stores it: inputs by outputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(gk.empty(inputs, outputs)), nn.Parameter(gk.empty(outputs))

    def forward(self, x):
        """Multiply and add."""
        return x @ self.weight + self.bias


class Block(nn.Module):
    """Attention over a cache, and then a feed-forward layer."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.ModuleDict({"c_attn": Affine(WIDTH, 3 * WIDTH), "c_proj": Affine(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"c_fc": Affine(WIDTH, 4 * WIDTH), "c_proj": Affine(4 * WIDTH, WIDTH)})
        for name in ("keys", "values"):
            self.register_buffer(name, gk.zeros(HEADS, POSITIONS, WIDTH // HEADS), persistent=False)

    def forward(self, x, start, visible):
        """Cache the tokens' keys and values from `start` on, and attend to the visible ones."""
        end = start + x.size(0)
        q, k, v = self.attn.c_attn(self.ln_1(x)).view(x.size(0), 3, HEADS, -1).permute(1, 2, 0, 3)
        self.keys[:, start:end], self.values[:, start:end] = k, v
        attended = F.scaled_dot_product_attention(q, self.keys[:, :end], self.values[:, :end], visible)
        x = x + self.attn.c_proj(attended.transpose(0, 1).flatten(1))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    """The decoder, for one sequence."""

    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens, start):
        """Return the logits that follow the tokens, of which the first is at the position `start`."""
        end = start + tokens.size(0)
        positions = gk.arange(start, end)
        x, visible = self.wte(tokens) + self.wpe(positions), gk.arange(end) <= positions[:, None]
        for block in self.h:
            x = block(x, start, visible)
        return F.linear(self.ln_f(x[-1]), self.wte.weight)


def pretrained():
    """Return the compiled model."""
    state, model = gk.load(hf_hub_download(REPOSITORY, "model.safetensors")), GPT2()
    model.load_state_dict({key: state[f"transformer.{key}"] for key in model.state_dict()})
    return gk.compile(model.eval(), freeze=True, dynamic=True)


@gk.no_grad()
def continuation(model, prompt, count):
    """Yield the logits of each of `count` new tokens, taking the likeliest each time."""
    tokens, start = gk.tensor(prompt), 0
    for _ in range(count):
        logits = model(tokens, start)
        yield logits
        tokens, start = logits.argmax().view(1), start + len(tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    text = tokenizer.encode(options.prompt).ids
    if not text or not 0 < options.tokens <= POSITIONS - len(text):
        parser.error(f"the prompt and the new tokens must each be some, and together at most {POSITIONS} tokens")
    new = [logits.argmax().item() for logits in continuation(pretrained(), text, options.tokens)]
    print(tokenizer.decode(text + new))
