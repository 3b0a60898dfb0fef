"""One run of `torch.export`, with an eye on what it would drop in silence."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import random
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gradkiln._pytorch.reading.exported.dims import Shapes
from gradkiln._pytorch.reading.exported.functions import Functions
from gradkiln._pytorch.reading.exported.programs import Export
from gradkiln._pytorch.reading.exported.results import exportable

_BLAMES_OBSERVER = re.compile(r"Caused by: .* in __torch_function__")
# What to add to PyTorch's own message, by a phrase in it.
_ADVICE = {
    "not a known type": "If that is a cache, pass use_cache=False among the examples",
    "specialized it to be a constant (1)": "A size that varies must be at least 2 in the example",
    "data-dependent": 'torch.compile(module, backend="gradkiln") can run Python that depends on a tensor\'s data',
}


class _Observer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notices the hooks that a model puts on its tensors, which leave no trace in the graph.

    It also answers `if torch.rand(()) < 0`, which export cannot. Many models train with such a LayerDrop of 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hook: str | None = None
        # The results of `rand` and of such a comparison, while no other op has come since.
        self._uniform = self._false = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            self.hook = "a hook that the model puts on a tensor"
        if function is torch.Tensor.__bool__ and args[0] is self._false:
            return False
        result = function(*args, **(kwargs or {}))
        is_less = function in (torch.Tensor.__lt__, torch.Tensor.lt) and len(args) == 2 and args[0] is self._uniform
        is_false = is_less and type(args[1]) in (int, float) and args[1] <= 0
        self._uniform, self._false = result if function is torch.rand else None, result if is_false else None
        return result


class _Generators:
    """The states of Python's and NumPy's generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def rewind(self) -> bool:
        """Go back to those states, and return whether anything was drawn."""
        has_drawn = random.getstate() != self._python or not all(
            map(np.array_equal, np.random.get_state(), self._numpy)
        )
        if has_drawn:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        return has_drawn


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
            text = "\n".join(blame if _BLAMES_OBSERVER.match(line) else line for line in text.splitlines())
            break
    advice = "".join(f"\n{advice}" for phrase, advice in _ADVICE.items() if phrase in text)
    return f"{type(error).__name__}: {text}{advice}"


def exported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes) -> Export:
    """Export a module in its present mode."""
    observer, functions, generators, program = _Observer(), Functions(), _Generators(), None
    while program is None:
        try:
            # Without grad mode, export would not mark the model's own `no_grad` regions.
            with (
                module.register_forward_hook(lambda _, __, result: exportable(result)),
                torch.enable_grad(),
                observer,
                functions.noted(),
                _without_failed_graph(),
            ):
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes.spec(), strict=False)
        except Exception as error:
            if not shapes.narrow(str(error)):
                problem = _explained(error)
                raise RuntimeError(f"torch.export cannot export this {type(module).__name__}. {problem}") from error
        finally:
            has_drawn = generators.rewind()
    functions.attach(program.graph_module)
    hooks = (f"the backward hook of {path or 'the model'}" for path, m in module.named_modules() if m._backward_hooks)
    return Export(program, inspect.signature(module.forward), observer.hook or next(hooks, None), has_drawn)
