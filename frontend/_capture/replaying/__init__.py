"""Replaying: around each run of the program, does again what the traced call did in Python.

`replay` writes that code, with `rebuilding` for the objects that the call made. If history leaves the call, `joining`
puts it on the eager tape as one node, whose backward is in `boundary`.
"""
