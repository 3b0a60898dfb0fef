"""Finds the Python state that a traced call reads and writes, and undoes the writes.

There is one rule. Watched code is followed an instruction at a time, and only what it reads is checked. All that
it hands to other code, or gets from it, is checked too; where that cannot be done, the user is warned.
"""
