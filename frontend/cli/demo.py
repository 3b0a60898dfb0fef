"""`gradkiln demo`: trains a character GPT through the public API."""

from __future__ import annotations

import copy
import math
import statistics
import sys
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

import gradkiln as gk
import gradkiln.distributed as dist
from gradkiln.cli.errors import CommandError
from gradkiln.cli.gpt import CONTEXT, GPT
from gradkiln.ir.printer import counted

STEPS = 600
BATCH = 12
PEAK_RATE, FINAL_RATE = 1e-3, 1e-4
WARM_UP = 100
# The held-out tenth must hold one window and its next character.
SHORTEST_TEXT = 10 * (CONTEXT + 1)
LARGEST_FILE = 256 << 20
# Validation covers the held-out text once, or this many batches spread evenly over it.
VALIDATION_BATCHES = 200
SAMPLE_LENGTH = 300
EAGER_STEPS = 3

Step = Callable[[gk.Tensor, gk.Tensor], gk.Tensor]


def read_text(path: Path | None) -> str:
    """Return the text to learn, with Unix line ends and composed accents."""
    if path is None:
        return "\n".join(topics.values())
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = unicodedata.normalize("NFC", file.read(LARGEST_FILE + 1))
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CommandError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise CommandError(f"{str(path)!r} is not UTF-8 text, since it has zero bytes; save it as UTF-8")
    if not SHORTEST_TEXT <= len(text) <= LARGEST_FILE:
        size = f"only {len(text)}" if len(text) < SHORTEST_TEXT else "too many"
        raise CommandError(f"{str(path)!r} has {size} characters; the demo takes {SHORTEST_TEXT} to {LARGEST_FILE:,}")
    return text


def learning_rate(step: int, steps: int) -> float:
    """Warm up linearly, and then decay along a cosine."""
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / WARM_UP
    progress = (step - WARM_UP) / max(steps - 1 - WARM_UP, 1)
    return FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def windows(ids: gk.Tensor, starts: gk.Tensor) -> tuple[gk.Tensor, gk.Tensor]:
    """Return the inputs and targets of the windows at `starts`."""
    text = ids[starts[:, None] + gk.arange(CONTEXT + 1)].long()
    return text[:, :-1], text[:, 1:]


def make_step(model: gk.nn.Module) -> tuple[Step, gk.optim.Optimizer]:
    """Return a function that trains `model` on one batch, and its optimizer."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = gk.optim.AdamW(groups, lr=PEAK_RATE, betas=(0.9, 0.99))

    def step(inputs: gk.Tensor, targets: gk.Tensor) -> gk.Tensor:
        optimizer.zero_grad()
        loss: gk.Tensor = model(inputs, targets)
        loss.backward()
        gk.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, optimizer


def timed_step(step: Step, ids: gk.Tensor) -> tuple[float, float]:
    """Train on a random batch, and return the loss and the seconds that the step took."""
    batch = windows(ids, gk.randint(len(ids) - CONTEXT, (BATCH,)))
    start = time.perf_counter()
    loss = step(*batch)
    return loss.item(), time.perf_counter() - start


def train(model: gk.nn.Module, ids: gk.Tensor, steps: int) -> list[float]:
    """Train with a compiled step, and return the seconds that each call took."""
    step, optimizer = make_step(model)
    step = gk.compile(step)
    seconds = []
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=4, disable=dist.get_rank() > 0
    ) as progress:
        task = progress.add_task("training", total=steps, loss="")
        for number in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(number, steps)
            loss, elapsed = timed_step(step, ids)
            seconds.append(elapsed)
            progress.update(task, advance=1, loss=f"loss {loss:.3f}")
    return seconds


@gk.no_grad()
def validation_loss(model: GPT, ids: gk.Tensor) -> float:
    """Return the mean loss over windows spread evenly across `ids`."""
    batches = min(math.ceil(len(ids) / (BATCH * CONTEXT)), VALIDATION_BATCHES)
    starts = gk.tensor(np.linspace(0, len(ids) - CONTEXT - 1, batches * BATCH)).long().view(batches, BATCH)
    loss = gk.compile(model)
    return statistics.fmean(loss(*windows(ids, row)).item() for row in starts)


@gk.no_grad()
def sample(model: GPT, prompt: gk.Tensor) -> list[int]:
    """Continue a full window of text."""

    @gk.compile
    def advance(window: gk.Tensor) -> gk.Tensor:
        following = gk.multinomial((model.logits(window[None])[0, -1] / 0.8).softmax(0), 1)
        return gk.cat([window[1:], following])

    window = prompt.long()
    ids = []
    for _ in range(SAMPLE_LENGTH):
        window = advance(window)
        ids.append(window[-1].item())
    return ids


def run(path: Path | None, steps: int, device: str = "cpu") -> None:
    """Train on a file, or on Python's help topics, and report. Under `mpiexec`, each rank draws its own batches."""
    dist.init_process_group()
    try:
        # Only the first rank has the standard input, and perhaps the file. It alone says if reading fails.
        texts: list[str | None] = [None]
        try:
            if dist.get_rank() == 0:
                texts = [read_text(path)]
        finally:
            dist.broadcast_object_list(texts)
        if texts[0] is not None:
            _run(texts[0], steps, device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def _run(text: str, steps: int, device: str, rank: int, ranks: int) -> None:
    alphabet = sorted(set(text))
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    ids = gk.from_numpy(np.searchsorted([ord(letter) for letter in alphabet], codes).astype(np.int32)).to(device)
    training, held_out = ids.split([len(ids) - len(ids) // 10, len(ids) // 10])

    gk.manual_seed(0)
    model = GPT(len(alphabet)).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    threads = gk.get_num_threads()
    machine = gk.cuda.get_device_name() if ids.is_cuda else counted(threads, "thread")
    machine = f"{ranks} ranks of {machine}" if ranks > 1 else machine
    if rank:
        gk.manual_seed(rank)
    else:
        print(f"{len(text):,} characters, {len(alphabet)} distinct; {size:,} parameters; {machine}")
    traces = gk.debug.counters()["traces"]
    first, *rest = train(gk.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model, training, steps)
    traces = gk.debug.counters()["traces"] - traces
    if rank:
        return

    # A text may hold control codes, and characters that the terminal's encoding lacks.
    shown = [letter if letter.isprintable() or letter in "\n\t" else " " for letter in alphabet]
    written = "".join(shown[number] for number in sample(model, held_out[:CONTEXT]))
    print(f"\n{written.encode(sys.stdout.encoding, 'replace').decode(sys.stdout.encoding)}\n")
    print(f"compile time {first:.2f} s (the first call; {counted(traces, 'trace')} in all)")
    eager_step, _ = make_step(copy.deepcopy(model))
    eager = min(timed_step(eager_step, training)[1] for _ in range(EAGER_STEPS))
    compiled = (
        f"{1e3 * statistics.median(rest):.1f} ms ({eager / statistics.median(rest):.1f}x)" if rest else "not timed"
    )
    print(f"time a step: eager {1e3 * eager:.1f} ms, compiled {compiled}")
    print(f"validation loss {validation_loss(model, held_out):.4f}")
