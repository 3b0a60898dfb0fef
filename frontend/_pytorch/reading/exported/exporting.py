"""One run of `torch.export`, with an eye on what it would drop in silence."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from gradkiln._pytorch.reading.exported.dims import Shapes
from gradkiln._pytorch.reading.exported.functions import Functions
from gradkiln._pytorch.reading.exported.isolation import Generators, numbers_of, restored
from gradkiln._pytorch.reading.exported.observer import Observer
from gradkiln._pytorch.reading.exported.programs import Export
from gradkiln._pytorch.reading.exported.results import exportable

_BLAMES_OBSERVER = re.compile(r"Caused by: .* in __torch_function__.*")
# What to add to PyTorch's own message, by a phrase in it.
_ADVICE = {
    "not a known type": "If that is a cache, pass use_cache=False among the examples",
    "specialized it to be a constant (1)": "A size that varies must be at least 2 in the example",
    "data-dependent": 'torch.compile(module, backend="gradkiln") can run Python that depends on a tensor\'s data',
}


@contextlib.contextmanager
def _without_failed_graph() -> Iterator[None]:
    """Hold back what goes to stderr, and drop it on an error: export prints there all the graph that it has by then."""
    with contextlib.redirect_stderr(io.StringIO()) as held:
        yield
    sys.stderr.write(held.getvalue())


def _explained(error: Exception) -> str:
    """Return PyTorch's message, with advice. Where it blames the observer, it is made to name the model's line."""
    text, frames = str(error).strip(), traceback.extract_tb(error.__traceback__)
    for frame, inner in itertools.pairwise(frames):
        if inner.name.endswith(("torch_function__", "torch_function")):
            blame = f"Caused by: {frame.filename}:{frame.lineno}, in {frame.line}"
            text = blame.join(_BLAMES_OBSERVER.split(text))
            break
    advice = "".join(f"\n{advice}" for phrase, advice in _ADVICE.items() if phrase in text)
    return f"{type(error).__name__}: {text}{advice}"


def exported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes) -> Export:
    """Export a module in its present mode."""
    observer, functions, generators, program = Observer(), Functions(), Generators(), None
    before, after = numbers_of(module), {}

    def finish(_: Any, __: Any, result: Any) -> Any:
        after.update(numbers_of(module))
        return exportable(result)

    while program is None:
        try:
            with restored(module), observer.watching(), functions.noted(), _without_failed_graph():
                module.register_forward_hook(finish)
                sizes = {"dynamic_shapes": shapes.spec(), "prefer_deferred_runtime_asserts_over_guards": shapes.defers}
                program = torch.export.export(module, args, kwargs, strict=False, **sizes)
        except Exception as error:
            if not shapes.narrow(str(error)):
                problem = _explained(error)
                raise RuntimeError(f"torch.export cannot export this {type(module).__name__}. {problem}") from error
        finally:
            has_drawn = generators.rewind()
    functions.attach(program.graph_module)
    hooks = (f"the backward hook of {path or 'the model'}" for path, m in module.named_modules() if m._backward_hooks)
    hook = observer.hook or next(hooks, None)
    return Export(program, inspect.signature(module.forward), hook, has_drawn, after != before, observer.has_seeded)
