"""`compile`. A call is recorded, its graph is compiled, and later calls are guarded and replayed.

`entry` keeps the cache of a compiled function, and `capture` takes one call through the three folders.
"""
