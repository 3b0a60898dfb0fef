"""Finds the lines that tests expect to be named."""

import inspect


def line_of(function, text):
    """Return `file:line` for the one line of a function that holds `text`."""
    lines, first = inspect.getsourcelines(function := inspect.unwrap(function))
    (number,) = (number for number, line in enumerate(lines, first) if text in line)
    return f"{inspect.getsourcefile(function)}:{number}"
