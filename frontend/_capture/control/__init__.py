"""Branches and loops that depend on data: `cond`, `while_loop` and `scan`.

`entry` has the three functions, and runs them eagerly. In a trace, `branches` and `loops` record each body as a
`recording.body.Body`, and add one node to the graph and one to the tape. The VJP of that node records another branch
or loop, whose body is the backward pass over the forward body's own tape (`tapes`). `closing` makes graphs of bodies,
and `grads` follows what they do to `.grad`.
"""
