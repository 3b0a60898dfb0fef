"""`compile`. A call is recorded, its graph is compiled, and later calls are guarded and replayed.

Each call of a compiled `function` looks through its `cache` of traces. If none fits, `first_call` has `capture` take
the call through the three folders, and compiles the graph.
"""
