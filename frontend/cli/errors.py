"""The error that a command shows without a traceback."""


class CommandError(Exception):
    """The user's input cannot be used. The message is one line that names the cause."""
