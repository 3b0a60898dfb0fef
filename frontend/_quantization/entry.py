"""The function `quantize`, which checks its arguments and loads the rest only when it is called."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TypeVar

from gradkiln._core.frames import at_users_line
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import is_pytorch, kind_of
from gradkiln._ops.encodings import INTEGER_BITS, SCHEMES
from gradkiln.nn._modules.module import Module

_M = TypeVar("_M", bound=Module)


def _patterns(option: str, given: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{option} takes names of weights or submodules, such as 'head' or 'blocks.*.gate.weight'")
    return patterns


@at_users_line
def quantize(
    module: _M,
    scheme: str,
    activations: str | None = None,
    *,
    group_size: int | None = 32,
    skip: str | Iterable[str] = (),
    transposed: str | Iterable[str] = (),
) -> _M:
    """Return a copy of a module whose weights are stored as `"bf16"`, `"f16"`, `"int8"` or `"int4"`.

    The weights are the floating-point parameters with two or more axes longer than 1. In the copy they are read as
    before, but cannot be written or trained. With `activations="int8"`, each product or convolution with a weight
    rounds its other operand as it runs.

    Integers have a scale for each `group_size` terms of a product's sum, or with None for the whole sum. `skip` names
    weights or submodules to leave alone, with `*` for any text. `transposed` names those that are stored inputs by
    outputs, as for `x @ w`, where neither a graph nor a bias shows it; that makes them faster.
    """
    if not isinstance(module, Module):
        advice = "; import it with from_torch() first" if is_pytorch(module, "nn.Module") else ""
        raise TypeError(f"quantize takes a module of gradkiln's, but got {kind_of(module)}{advice}")
    if scheme not in SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(map(repr, SCHEMES))}, but got {scheme!r}")
    if activations not in (None, "int8"):
        raise ValueError(f"activations must be 'int8' or None, but got {activations!r}")
    if activations and scheme not in INTEGER_BITS:
        raise ValueError(f"activations='int8' needs weights of 'int8' or 'int4', but the scheme is {scheme!r}")
    if group_size is not None and (operator.index(group_size) < 2 or group_size % 2):
        raise ValueError(f"group_size must be a positive even number or None, but got {group_size}")
    if modes.trace:
        modes.trace.refuse("quantize() needs the data of the weights; call it outside the compiled function")
    from gradkiln._quantization.copying import Options, quantized_copy

    group_size = group_size and operator.index(group_size)
    patterns = _patterns("skip", skip), _patterns("transposed", transposed)
    return quantized_copy(module, Options(scheme, bool(activations), group_size, *patterns))
