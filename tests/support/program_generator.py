"""Random programs: ops, views, in-place writes, aliased arguments, backward, assignments to `.grad`, control flow.

A program is source text, so a difference that it finds can be kept as a test. Each line is tried eagerly as it is
drawn, which gives the shapes for the next. A program is either stepwise, on small integers where every library
computes exactly, or smooth, where rounding cannot flip a comparison.

A sized program spells each size as an expression, and comes in versions that differ only in their arguments' sizes.
A selecting program is one whose versions differ in how many rows a mask selects.
"""

import math
import operator
import random
from typing import NamedTuple

from control_generator import control_flow, tensor_names
from hypothesis import strategies as st
from programs import Program, environment

import gradkiln as gk
from gradkiln.ir.op import IRError

SIZES = (1, 2, 2, 3, 3, 4, 5, 8, 17, 33, 70)
MOST_ELEMENTS = 6000
LARGE_VERSIONS = 3
# A compiled body may not give a tensor its first gradient on some paths only.
FIRST_GRADIENTS = "for t in (a, b, c, k): t.grad = t.detach() * 0 if t.is_leaf and t.requires_grad else None"
# Integers up to here, and their products with a few others, are exact in float32.
LARGEST = 2000

VIEWS = (
    "{x}.transpose({dim}, {other_dim})",
    "{x}.narrow({dim}, {start}, {length})",
    "{x}.select({dim}, {start})",
    "{x}[..., {start}::2]",
    "{x}[1:]",
    "{x}.unsqueeze({dim})",
    "{x}.unsqueeze(0).expand({count}, *{shape})",
    "{x}.reshape({reshaped})",
    "{x}.flatten()",
    "{x}.diagonal(0, {dim}, {other_dim})",
    "{x}.chunk(2, {dim})[-1]",
    "{x}.unbind({dim})[{start}]",
    "{x}.detach()",
    "{x}.contiguous()",
)
LINEAR = (
    "{x} + {y}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} * {number}",
    "{number} - {x}",
    "{x}.clone()",
    "{x}.sum({dim})",
    "{x}.sum()",
    "{x} - {x}.sum({dim}, keepdim=True)",
    "{x}.cumsum({dim})",
    "{x}.flip({dim})",
    "{x}.roll({count}, {dim})",
    "{x}.tril()",
    "{x} @ {y}",
    "{x} @ {y}.mT",
    "{x}.mT @ {y}",
    "T.cat([{x}, {y}], {dim})",
    "T.stack([{x}, {y}], {dim})",
    "T.nn.functional.pad({x}, (1, {count}))",
    "T.zeros_like({x})",
    "{x} + T.arange({shape}[-1])",
    "{x}.index_select({dim}, T.tensor({indices}))",
    "{x}.index_add({dim}, T.tensor({indices}), {y}.index_select({dim}, T.tensor({indices})))",
    "{x}.double().to({x}.dtype)",
)
STEPWISE = (
    "{x}.relu()",
    "{x}.abs()",
    "{x}.maximum({y})",
    "T.where({x} > {y}, {x}, -{y})",
    "{x}.masked_fill({y} < 0, {number})",
    "{x}.clamp(-2, 3)",
    "{x}.max({dim})[0]",
    "{x} - {x}.min({dim}, keepdim=True)[0]",
    "{x}.argmax({dim}).to({x}.dtype)",
    "{x}.sort(dim={dim}, stable=True)[0]",
    "{x}.gather({dim}, {y}.detach().abs().long() % {shape}[{dim}])",
    "({x}.long() // 2).to({x}.dtype)",
)
SMOOTH = (
    "{x}.tanh()",
    "{x}.sin()",
    "{x}.sigmoid()",
    "{x} / ({y} * {y} + 1)",
    "{x}.mean({dim})",
    "{x}.softmax({dim})",
    "{x}.log_softmax({dim})",
    "{x}.logsumexp({dim})",
    "T.nn.functional.gelu({x})",
    "T.nn.functional.layer_norm({x}, {shape}[-1:], eps=0.1)",
    "T.nn.functional.scaled_dot_product_attention({x}, {y}, {y})",
)
WRITES = (
    "{x}.add_({y}.clone())",
    "{x}.mul_({y} * 1)",
    "{x}.copy_({y} + 0)",
    "{x}.sub_({x}.flip({dim}))",
    "{x}.mul_({number})",
    "{x}.neg_()",
    "{x}.transpose_({dim}, {other_dim})",
    "{x}.unsqueeze_({dim})",
    "{x}.fill_({number})",
    "{x}[{start}] = {y}.sum()",
    "{x}[1:] = {x}[:-1].clone()",
    "{x}.narrow({dim}, {start}, {length}).add_({number})",
    "{x}.index_add_({dim}, T.tensor({indices}), {y}.index_select({dim}, T.tensor({indices})))",
    "{x}.index_copy_({dim}, T.tensor([{start}]), {y}.sum({dim}, keepdim=True))",
    "{x}.transpose(0, {dim})[T.tensor([{start}])] = {y}.sum()",
    "with T.no_grad(): {x}.add_({y}.clone())",
    "with T.no_grad(): {x}.mul_({number})",
    # The operand may overlap the target, for which PyTorch defines no result.
    "{x}.add_({y})  # overlaps",
    "{x}.copy_({y})  # overlaps",
)
GRADIENTS = (
    "{x}.sum().backward(retain_graph=True)",
    "({x} * {y}).sum().backward(retain_graph=True)",
    "{x}.backward({x}.detach().clone(), retain_graph=True)",
    "{x}.sum().backward()",
    "{leaf}.grad = None",
    "{leaf}.grad = {leaf}.detach() * 2",
    "{new} = {leaf}.grad if {leaf}.grad is not None else {leaf}.detach()",
    "{new} = T.autograd.grad(({x} * {x}).sum(), {leaf}, create_graph=True)[0] + {leaf}",
    "{new} = {x}.detach().clone().requires_grad_()",
)


# These are only in sized programs.
OF_SIZES = (
    "{x} * {size}",
    "{x} + i",
    "{x} - T.tensor([{size}, {x}.numel() % 5]).sum()",
    "{x}[-{count}:]",
    "{x}[:{count}]",
    "{x}[..., :-1]",
    "{x}[..., 1:-1:{count}]",
    "{x}[..., 1:] - {x}[..., :-1]",
    "{x}[i:]",
    "{x}.transpose(0, {dim})[{start} : {start} + {length}]",
    "{x}.split([{start}, {size} - {start}], {dim})[{count} - 2]",
    "{x}.roll({start} - i, {dim})",
    "{x}.triu(i - 1)",
    "{x}.repeat_interleave({count}, {dim})",
    "{x}.tile({count})",
    "{x}.unsqueeze(-1).expand(*{shape}, {size} % 4)",
    "{x}.diagonal({count} - 1, {dim}, {other_dim})",
    "{x} @ T.eye({shape}[-1], {size}, dtype={x}.dtype)",
    "{x} + T.randint(3, {shape})",
    "{x}.index_select({dim}, T.arange(0, {size}, {count}))",
    "{x}.index_add({dim}, T.arange({size}) // 2, {y})",
    "T.einsum('...i,...i->...', {x}, {y})",
    "T.nn.functional.pad({x}, (i, -{shape}[-1] % 4))",
)
# These are only in selecting programs, where `b` is positive for the rows that are selected.
SELECTING = (
    "{x}[b > 0]",
    "{x}[b <= 0]",
    "{x}[{x} > 0]",
    "{x}[{y}.sum(-1) > 0]",
    "{x}[T.where({x} > {y})]",
    "{x}.masked_select({y} < 1)",
    "{x}.masked_scatter({x} > 0, {y}[{x} > 0] + 1)",
    "{x}.nonzero().to({x}.dtype)",
    "{x}.detach().round().unique(return_counts=True)[{count} - 2].to({x}.dtype)",
    "{x}.repeat_interleave((b > 0).sum() % 3, {dim})",
    "{x}[: (b > 0).sum()]",
    "{x}[..., (b > 0).sum() - 3 :]",
    "{x}[..., None] * T.arange((b > 0).sum())",
)
SELECTING_WRITES = ("{x}[{x} > 0] = {y}[{x} > 0] * 2", "{x}[b > 0] += {y}", "{x}[: (b > 0).sum()] -= 1")
# Each of these fixes a size, so a sized program has another line in its place.
FIXING = {
    "{x}.unbind({dim})[{start}]": "T.stack([{x}, {y}], {dim}).unbind({dim})[1]",
    "T.nn.functional.scaled_dot_product_attention({x}, {y}, {y})": (
        "T.nn.functional.scaled_dot_product_attention({x}[..., None] * T.arange(3), *[T.stack([{y}] * 3, -1)] * 2)"
    ),
}


class Choices(NamedTuple):
    """Decisions made by `draw(lowest, highest)`. Hypothesis can shrink those that it makes."""

    draw: object

    def below(self, count):
        return self.draw(0, max(count, 1) - 1)

    def of(self, options):
        return options[self.below(len(options))]


def _argument(choose, shape, tracked, depth):
    """Return an expression for an argument of `shape`, which may share memory with others."""
    numel, base = math.prod(shape), choose.of(("p", "q"))
    start = choose.of((0, 1, numel))
    forms = [f"{base}[{start}:{start + numel}].view({shape})", f"{base}[{start}:{start + 2 * numel}:2].view({shape})"]
    forms.append(f"{base}[{start}:{start + numel}].view({shape[::-1]}).permute({tuple(range(len(shape)))[::-1]})")
    forms += [f"{form}.clone()" for form in forms]
    if tracked:
        # With control flow there are more backward passes, which must not reach history from outside.
        return choose.of((f"w[:{numel}].view({shape}) * 2", *[f"{forms[0]}.clone().requires_grad_()"] * (1 + depth)))
    return choose.of(forms)


def _fixed_sizes(choose, x, shape, dim):
    """Return the ways to fill the fields that are about sizes, with numbers."""
    size, numel = shape[dim] if shape else 1, math.prod(shape)
    start = choose.below(size)
    return {
        "shape": lambda: shape,
        "start": lambda: start,
        "length": lambda: size - start - choose.below(size - start + 1),
        "indices": lambda: [choose.below(size) for _ in range(choose.of((1, 3)))],
        "reshaped": lambda: (first := choose.of([n for n in (2, 3, 4, 5, 17, 1) if numel % n == 0]), numel // first),
    }


def _varying_sizes(choose, x, shape, dim):
    """Return the ways to fill the fields that are about sizes, with expressions that fit any size."""
    size = f"{x}.shape[{dim}]" if shape else "1"
    start = choose.of(("0", f"{size} // 2", f"{size} // 3"))
    reshapes = f"{x}.shape[::-1]", f"({x}.shape[:-1].numel(), {x}.shape[-1])", f"(-1, {size})", f"(1, {x}.numel())"
    return {
        "shape": lambda: f"{x}.shape",
        "size": lambda: size,
        "start": lambda: start,
        "length": lambda: choose.of((f"{size} - {start}", f"{size} // 2", f"({size} + 1) // 3")),
        "indices": lambda: choose.of((f"[{start}]", f"[{size} - 1, 0, {start}]")),
        "reshaped": lambda: choose.of(reshapes),
    }


def _line(choose, scope, templates, sizes):
    tensors = tensor_names(scope)
    x = choose.of(tensors)
    shape = tuple(scope[x].shape)
    alike = [name for name in tensors if tuple(scope[name].shape)[-1:] in (shape[-1:], (), (1,))]
    dim = choose.below(len(shape))
    lazily = sizes(choose, x, shape, dim) | {
        "y": lambda: choose.of(alike),
        "leaf": lambda: choose.of([n for n in tensors if scope[n].is_leaf and scope[n].requires_grad]),
        "other_dim": lambda: choose.below(len(shape)),
        "count": lambda: choose.of((2, 3)),
        "number": lambda: choose.of((2, -1, 0, 1, 3)),
    }
    template = choose.of(choose.of(templates))
    fields = {key: make() for key, make in lazily.items() if f"{{{key}}}" in template}
    if template not in WRITES + SELECTING_WRITES + GRADIENTS:
        template = "{new} = " + template
    return template.format(x=x, dim=dim, new=f"v{len(scope)}", **fields)


def _is_tame(scope):
    tensors = [value for value in scope.values() if isinstance(value, gk.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
    return all(t.numel() <= 4 * MOST_ELEMENTS and not (abs(t.numpy(force=True)) > LARGEST).any() for t in tensors)


def _execute(line, scope):
    try:
        exec(line, scope)
    finally:
        del scope["__builtins__"]


def _run(line, scope):
    """Run a line, and return whether it belongs in a program."""
    try:
        _execute(line, scope)
    except IRError:
        raise
    except (RuntimeError, IndexError, ValueError):
        return False
    return _is_tame(scope)


def _after(program, lines):
    scope = environment(gk, program)
    scope |= dict(zip("abc", eval(program.calls[0], scope), strict=True))
    del scope["__builtins__"]
    for line in lines:
        _execute(line, scope)
    return scope


class Drawing(NamedTuple):
    """How lines are drawn for some versions of a program. Branches and loops nest at most `depth` deep."""

    choose: Choices
    versions: list
    templates: list
    sizes: object
    depth: int = 0

    def lines(self, before, tries):
        """Return lines that work after some others in all versions, and the variables of each after them."""
        lines, scopes = (), [_after(version, before) for version in self.versions]
        for _ in range(tries):
            if self.depth and not self.choose.below(7 - 2 * self.depth):
                line = control_flow(self._replace(depth=self.depth - 1), (*before, *lines), scopes)
            else:
                line = _line(self.choose, scopes[0], self.templates, self.sizes)
            if line and all(_run(line, scope) for scope in scopes):
                lines += (line,)
            elif line:
                scopes = [_after(version, (*before, *lines)) for version in self.versions]
        return lines, scopes


def _body(drawing, tries, start=()):
    """Return lines that work in all versions of a program, and the names to return."""
    choose = drawing.choose
    start += (FIRST_GRADIENTS,) if drawing.depth and choose.below(4) else ()
    lines, scopes = drawing.lines(start, tries)
    names = [name for name in reversed(scopes[0]) if name[0] == "v"] or ["a"]
    return {"lines": start + lines, "returns": ", ".join({choose.of(names): None for _ in range(choose.of((3, 1, 6)))})}


def _templates(groups, depth):
    """Leave out, beside control flow, the lines that could tell a `.grad` of zeros from None."""
    return [[line for line in group if not (depth and "is not None" in line)] for group in groups]


def _fixed_program(choose, sizes=SIZES, depth=0):
    smooth = choose.of((False, True))
    shape = tuple(choose.of(sizes) for _ in range(choose.of((2, 2, 3, 1))))
    shape = shape if math.prod(shape) <= MOST_ELEMENTS // 2 else shape[:1]
    shapes = shape, choose.of((shape, shape[-1:], (shape[-1], choose.of(sizes[:-1])))), shape
    tracked = False, choose.of((False, False, True)), choose.of((False, True))
    calls = [", ".join(_argument(choose, *pair, depth) for pair in zip(shapes, tracked, strict=True)) for _ in range(2)]
    dtype = "float64" if smooth else choose.of(("float32", "float64"))
    program = Program(dtype, shape, max(map(math.prod, shapes)), (calls[0], *calls), (), "", choose.of((False, True)))
    templates = LINEAR, VIEWS, WRITES, SMOOTH if smooth else STEPWISE, GRADIENTS, LINEAR, VIEWS
    drawing = Drawing(choose, [program], _templates(templates, depth), _fixed_sizes, depth)
    return program._replace(**_body(drawing, choose.of((3, 5, 7) if depth else (16, 4, 8, 28))), has_control=depth > 0)


@st.composite
def programs(draw):
    return _fixed_program(Choices(lambda lowest, highest: draw(st.integers(lowest, highest))))


def control_program(seed):
    """Return a program with branches and loops, in which are lines like any others."""
    return _fixed_program(Choices(random.Random(seed).randint), SIZES[:-4], depth=2)


def _sizes(rng, rank):
    """Return values of `rank + 1` sizes: two unlike sets of unlike numbers, one more, and then sets with 1 and 0."""
    pool = (4, 5, 6, 7, 9, 16, 17, 19, 33) + (40, 64, 70, 131) * (rank < 3)
    found = []
    while len(found) < 3:
        sizes = rng.sample(pool, rank + 1)
        if math.prod(sizes[:rank]) <= MOST_ELEMENTS // 2 and all(map(operator.ne, sizes, found[0] if found else ())):
            found.append(sizes)
    for small in (1, 0, rng.choice((1, 2))):
        sizes = [rng.choice((small, 2, 3, 8)) for _ in range(rank + 1)]
        sizes[rng.randrange(rank)] = small
        found.append(sizes)
    return found


def sized_program(seed, depth=0):
    """Return the versions of a program, whose first `LARGE_VERSIONS` have no size below 4.

    Branches and loops nest at most `depth` deep in it.
    """
    rng = random.Random(seed)
    choose = Choices(rng.randint)
    smooth, rank, form = choose.of((False, True)), choose.of((2, 2, 3, 1)), choose.below(3)
    tracked = False, choose.of((False, False, True)), choose.of((False, True))
    # Most arguments are contiguous and apart, since gaps and overlaps each narrow a trace.
    are_plain = [choose.below(6) > 0 for _ in tracked]
    dtype, as_if_large = "float64" if smooth else choose.of(("float32", "float64")), choose.of((False, True))
    versions = []
    for *sizes, other in _sizes(rng, rank):
        shape, alike = tuple(sizes), Choices(random.Random(seed).randint)
        shapes = shape, (shape, shape[-1:], (shape[-1], other))[form], shape
        arguments = [_argument(alike, *pair, depth) for pair in zip(shapes, tracked, strict=True)]
        for place, is_plain in enumerate(are_plain):
            if is_plain and not tracked[place]:
                arguments[place] += ".clone(memory_format=T.contiguous_format)"
        versions.append(
            Program(dtype, shape, max(map(math.prod, shapes)), (", ".join(arguments),), (), "", as_if_large)
        )
    groups = LINEAR, VIEWS, WRITES, SMOOTH if smooth else STEPWISE, GRADIENTS, LINEAR, VIEWS, OF_SIZES, OF_SIZES
    templates = [[FIXING.get(template, template) for template in group] for group in groups]
    drawing = Drawing(choose, versions[:LARGE_VERSIONS], _templates(templates, depth), _varying_sizes, depth)
    body = _body(drawing, choose.of((4, 6) if depth else (6, 10, 16)))
    return [version._replace(**body, has_control=depth > 0) for version in versions]


def selecting_program(seed, depth=0):
    """Return the versions of a program, whose mask selects all rows, some, some others, one and none."""
    rng = random.Random(seed)
    choose = Choices(rng.randint)
    smooth, rows = choose.of((False, True)), choose.of((7, 9, 19, 40))
    shape = (rows, *(choose.of((2, 3, 4, 17)) for _ in range(choose.below(3))))
    a, c = (_argument(choose, shape, tracked, depth) for tracked in (False, choose.of((False, True))))
    dtype, as_if_large = "float64" if smooth else choose.of(("float32", "float64")), choose.of((False, True))
    versions = []
    for count in (rows, *rng.sample(range(4, rows), 2), 1, 0):
        signs = rng.sample([1] * count + [-1] * (rows - count), rows)
        call = f"{a}, T.tensor({signs}, dtype=p.dtype), {c}"
        versions.append(Program(dtype, shape, math.prod(shape), (call,), (), "", as_if_large))
    groups = LINEAR, VIEWS, WRITES, GRADIENTS, OF_SIZES, SELECTING, SELECTING + SELECTING_WRITES * 4
    # A rounding must not change what is selected.
    groups = (*groups[:5], SMOOTH) if smooth else (*groups, STEPWISE)
    templates = [[FIXING.get(template, template) for template in group] for group in groups]
    start = "v_a = a[b > 0]", "v_k = (k * c)[b > 0]"
    drawing = Drawing(choose, versions[:LARGE_VERSIONS], _templates(templates, depth), _varying_sizes, depth)
    body = _body(drawing, choose.of((4, 6) if depth else (4, 8, 12)), start)
    return [version._replace(**body, has_control=depth > 0) for version in versions]
