"""`cond`, `while_loop` and `scan`: their arguments, and what they do eagerly.

Each turns the user's functions into ones on flat lists of tensors. Both modes then give those copies, and copy what
they return, so that neither can tell the other by which tensors share memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gradkiln._capture.control.operands import depend_on, edges_in
from gradkiln._capture.control.trees import Step, Tree, flatten
from gradkiln._core.frames import at_users_line
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import kind_of
from gradkiln._core.tensors import clone_of, impl_of, read, shape_of
from gradkiln._ops.arguments import is_number
from gradkiln._ops.creation import tensor, zeros
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import holds
from gradkiln.ir.types import BOOL
from gradkiln.runtime import claims


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [clone_of(read(tensor)) for tensor in tensors]


def _disagree(problem: str) -> NoReturn:
    if modes.trace:
        modes.trace.refuse(problem)
    raise RuntimeError(problem)


def _require_functions(name: str, **functions: object) -> None:
    for argument, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name}: {argument} must be callable, but is {kind_of(function)}")


def _as_tuple(arguments: Any, what: str) -> tuple[Any, ...]:
    if not isinstance(arguments, tuple | list):
        raise TypeError(f"{what} must be a tuple or a list, but is {kind_of(arguments)}")
    return tuple(arguments)


def _as_predicate(value: Any, what: str) -> Tensor:
    """Return a number, or a tensor of one element, as a bool without dimensions."""
    if not isinstance(value, Tensor):
        if not is_number(value):
            raise TypeError(f"{what} must be a bool or a tensor of one element, but is {kind_of(value)}")
        value = tensor(bool(value))
    if not holds(impl_of(value).layout.numel == 1):
        raise RuntimeError(f"{what} must have one element, but is {impl_of(value).type}")
    scalar: Tensor = value.detach().reshape(())
    return scalar.to(BOOL)


@at_users_line
def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """Return `true_fn(*operands)` if `pred` is true, and else `false_fn(*operands)`. Only that one runs.

    `pred` is a tensor of one element, or a Python bool. Both functions must return tensors of the same types in the
    same containers, and the results are new tensors. The functions may write to tensors, but not to Python objects.
    """
    _require_functions("cond", true_fn=true_fn, false_fn=false_fn)
    operands = _as_tuple(operands, "cond: operands")
    if is_number(pred):
        return (true_fn if pred else false_fn)(*operands)
    predicate = _as_predicate(pred, "cond: pred")
    trees: dict[bool, Tree] = {}
    edges = edges_in(operands)

    def branch(is_taken: bool) -> list[Tensor]:
        tensors, trees[is_taken] = flatten((true_fn if is_taken else false_fn)(*operands), "the result of a branch")
        if len(trees) == 2 and not trees[True].agrees_with(trees[False]):
            _disagree(f"the branches of cond() disagree: true_fn returns {trees[True]}, and false_fn {trees[False]}")
        return tensors

    if modes.trace is None:
        results = _copies(branch(bool(predicate)))
    else:
        # Imported here so that `import gradkiln` loads no tracer.
        from gradkiln._capture.control.branches import trace_cond

        results = trace_cond(predicate, branch, (true_fn, false_fn, operands))
    depend_on(results, edges)
    return trees.popitem()[1].filled(results)


def _next_carry(returned: Any, tree: Tree, name: str) -> list[Tensor]:
    tensors, new = flatten(returned, f"the carry of {name}()")
    if not new.agrees_with(tree):
        _disagree(f"the carry of {name}() changes its type: it starts as {tree}, and the body returns {new}")
    return tensors


@at_users_line
def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]) -> Any:
    """Replace `carried_inputs` by `body_fn(*carried_inputs)` while `cond_fn(*carried_inputs)`, and return the last.

    The carried tensors keep their types, and a number among them becomes a tensor. The functions get copies of them.
    They may write to tensors, but not to Python objects. A compiled loop has no gradient.
    """
    _require_functions("while_loop", cond_fn=cond_fn, body_fn=body_fn)
    carry, tree = flatten(_as_tuple(carried_inputs, "while_loop: carried_inputs"), "the carry of while_loop()")

    def goes_on(carry: list[Tensor]) -> Tensor:
        return _as_predicate(cond_fn(*tree.filled(carry)), "while_loop: the result of cond_fn")

    def trip(carry: list[Tensor]) -> list[Tensor]:
        returned = body_fn(*tree.filled(carry))
        carried = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        return _copies(_next_carry(carried, tree, "while_loop"))

    carry = _copies(carry)
    if modes.trace is not None:
        from gradkiln._capture.control.loops import trace_while_loop

        return tree.filled(trace_while_loop(goes_on, trip, carry, (cond_fn, body_fn)))
    while goes_on(carry):
        carry = trip(carry)
    return tree.filled(carry)


def _rows_first(xs: list[Tensor], dim: int) -> tuple[list[Tensor], int]:
    """Return tensors with the axis `dim` in front, and that axis counted from the front."""
    if not xs:
        raise RuntimeError("scan: xs must hold a tensor, whose length is the number of trips")
    if dim < 0:
        dim += xs[0].ndim
    shapes = [shape_of(x) for x in xs]
    if not all(0 <= dim < len(shape) and holds(shape[dim] == shapes[0][dim]) for shape in shapes):
        listed = ", ".join(str(impl_of(x).type) for x in xs)
        raise RuntimeError(f"scan: all of xs must have the axis `dim`, and one length along it, but they are {listed}")
    return [x.movedim(dim, 0) if dim else x for x in xs], dim


def _empty_outputs(trip: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Return the outputs of a scan that makes no trip. A trace finds their types, and changes nothing."""
    from gradkiln._capture.guarding.watched import WatchedTrace

    trace = WatchedTrace()
    try:
        rows = claims.claiming(lambda: trace.run(lambda: [impl_of(y) for y in trip()], (), {}))
    finally:
        trace.uninstall()
    return [zeros((0, *row.type.shape), dtype=row.type.dtype, device=row.storage.device) for row in rows]


def _scan_eagerly(step: Step, init: list[Tensor], xs: list[Tensor], reverse: bool) -> tuple[list[Tensor], list[Tensor]]:
    carry, rows = _copies(init), list(zip(*(x.unbind() for x in _copies(xs)), strict=True))
    if not rows:
        return carry, _empty_outputs(lambda: step(_copies(init), [x.new_zeros(x.shape[1:]) for x in xs])[1])
    outputs = []
    for row in rows[::-1] if reverse else rows:
        carry, output = map(_copies, step(carry, _copies(row)))
        outputs.append(output)
    return carry, [stack(column) for column in zip(*(outputs[::-1] if reverse else outputs), strict=True)]


@at_users_line
def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = combine_fn(carry, x)` for each slice `x` of `xs` along `dim`, starting from `init`.

    Return the last carry, and the `y` stacked along `dim`. With `reverse` the last slice comes first, and each `y`
    still lies where its `x` does. The function gets copies. It may write to tensors, but not to Python objects.
    """
    _require_functions("scan", combine_fn=combine_fn)
    if not isinstance(dim, int) or not isinstance(reverse, bool):
        raise TypeError(f"scan: dim must be an int and reverse a bool, but they are {dim!r} and {reverse!r}")
    (carry, carry_tree), (sliced, row_tree) = flatten(init, "the carry of scan()"), flatten(xs, "xs")
    sliced, dim = _rows_first(sliced, dim)
    output_trees: list[Tree] = []

    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        returned = combine_fn(carry_tree.filled(carry), row_tree.filled(rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"scan: combine_fn must return a carry and an output, but gave {kind_of(returned)}")
        outputs, tree = flatten(returned[1], "the output of scan()")
        if not output_trees:
            output_trees.append(tree)
        elif not tree.agrees_with(output_trees[0]):
            _disagree(f"the output of scan() changes its type: it is {output_trees[0]} at first, and then {tree}")
        return _next_carry(returned[0], carry_tree, "scan"), outputs

    if modes.trace is None or (modes.unrolls_scans and holds(shape_of(sliced[0])[0] > 0)):
        carry, stacks = _scan_eagerly(step, carry, sliced, reverse)
    else:
        from gradkiln._capture.control.loops import trace_scan

        carry, stacks = trace_scan(step, carry, sliced, reverse, (combine_fn,))
    stacks = [y.movedim(0, dim) if 0 < dim < y.ndim else y for y in stacks]
    return carry_tree.filled(carry), output_trees[0].filled(stacks)
