"""The branches and loops of random programs. A `Drawing` of `program_generator.py` gives the lines in them."""

import gradkiln as gk

MOST_TRIPS = 9
# A compiled body refuses these on an older tensor, so they are made rare.
RARE_IN_BODIES = ("transpose_(", "unsqueeze_(", ".grad = ", ".backward()")


def tensor_names(scope):
    return [name for name in reversed(scope) if isinstance(scope[name], gk.Tensor) and name not in tuple("pqwt")]


def _function(drawing, before, name, parameters, kinds):
    """Return the source of a function whose results have the types of the variables `kinds`, or any for None.

    Its lines are drawn with the `parameters` bound to the expressions that are given for them.
    """
    bound = tuple(f"{parameter} = {value}" for parameter, value in parameters.items())
    if drawing.choose.below(8):
        usual = [[x for x in group if not any(part in x for part in RARE_IN_BODIES)] for group in drawing.templates]
        drawing = drawing._replace(templates=usual)
    lines, scopes = drawing.lines((*before, *bound), drawing.choose.of((2, 3, 5)))
    results = []
    for kind in kinds:
        fits = [n for n in tensor_names(scopes[0]) if not kind or all(s[n].shape == s[kind].shape for s in scopes)]
        # The latest are the most interesting.
        results.append(drawing.choose.of(fits[:3]))
    return [f"def {name}({', '.join(parameters)}):", *(f"    {part}" for x in lines for part in x.split("\n"))], results


def control_flow(drawing, before, scopes):
    """Return the lines of a `cond`, a `while_loop` or a `scan`, as one."""
    choose, number, tensors = drawing.choose, len(scopes[0]), tensor_names(scopes[0])
    x, y, tested = choose.of(tensors), choose.of(tensors), choose.of(tensors)
    f, g, one, two, row = f"f{number}", f"g{number}", f"v{number}", f"v{number + 1}", f"v{number + 2}"
    # No sum is near that number, so rounding cannot flip the test.
    test = f"{tested}.sum() {choose.of('<>')} {choose.of((0.37, -2.37, 5.37))}"
    kind = choose.of(("cond", "scan", "cond", "scan", "while_loop"))
    if kind == "cond":
        source = []
        for name in (f, g):
            lines, results = _function(drawing, before, name, {one: x}, (x, y))
            source += [*lines, f"    return {', '.join(results)}"]
        return "\n".join([*source, f"{one}, {two} = T.cond({test}, {f}, {g}, ({x},))"])
    carry = {one: f"{x}.contiguous().clone()", two: f"{y}.contiguous().clone()"}
    if kind == "while_loop":
        lines, results = _function(drawing, before, f, carry, (one, two))
        goes_on = f"lambda n, *_: n < {choose.of((0, 2))} + ({test})"
        loop = f"T.while_loop({goes_on}, lambda n, *carry: (n + 1, *{f}(*carry)), (0, {x}, {y}))"
        # A compiled one has no gradient.
        call = f"{one}, {two} = " + (f"map(T.detach, {loop}[1:])" if choose.below(4) else f"{loop}[1:]")
        return "\n".join([*lines, f"    return {', '.join(results)}", call])
    dim = choose.below(scopes[0][tested].ndim)
    if not all(scope[tested].ndim and 0 < scope[tested].shape[dim] <= MOST_TRIPS for scope in scopes):
        return None
    parameters = carry | {row: f"{tested}.select({dim}, 0).contiguous().clone()"}
    lines, (first, second, output) = _function(drawing, before, f, parameters, (one, two, None))
    options = f"dim={dim}, reverse={choose.of((False, True))}"
    call = f"({one}, {two}), {row} = T.scan(lambda carry, x: {f}(*carry, x), ({x}, {y}), {tested}, {options})"
    return "\n".join([*lines, f"    return ({first}, {second}), {output}", call])
