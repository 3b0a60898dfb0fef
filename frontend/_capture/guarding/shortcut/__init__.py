"""The shortcut: native code checks the state that stays the same from call to call, and Python guards only the rest.

A guard is a function of some words of memory: an object's class, a slot, an entry of a dict. While those words keep
their values, it holds. A flat table of addresses and values is checked many times faster than the guards, since its
cache misses overlap, and it can only ever say "nothing has changed". Whatever else happens, the guards decide.

1. `words` checks such a table, in C.
2. `layouts` knows where CPython keeps things, and has tried that out. `memory` reads objects, and notes the words.
3. `proving` finds the words that imply each guard.
4. `steady` sees which of those stay the same, and writes a second function that has one table in their guards' place.
"""
