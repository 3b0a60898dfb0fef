"""Whatever is done to objects, a read gives the same result for as long as the words that it noted are unchanged."""

import contextlib
import copy
import os
import random
import types
from collections import OrderedDict

from gradkiln._capture.guarding.shortcut.layouts import layouts
from gradkiln._capture.guarding.shortcut.memory import Memory
from gradkiln._capture.guarding.shortcut.words import Unprovable, native, table
from gradkiln._capture.guarding.watching.objects import MISSING

NAMES = ["a", "b", "c", "d"]
# `x` and `y` are random objects, `name` and `index` are random too, and `new` makes another object.
CHANGES = [
    compile(change, change, "exec")
    for change in """
    x.a = new()
    x.b = y
    x.c = 1; del x.c
    setattr(x, name, new())
    delattr(x, name); setattr(x, name, new())
    delattr(x, name)
    [setattr(x, f"more{n}", n) for n in range(rng.choice([1, 5, 40]))]
    setattr(type(x)(), f"other{index}", 1)
    x.__dict__ = vars(y)
    x.__dict__ = vars(x).copy()
    del x.__dict__
    x.__class__ = type(y)
    type(x).__bases__ = (rng.choice(bases),)
    rng.choice(bases).slot = property(lambda self: y)
    del rng.choice(bases).slot
    x.slot = new()
    del x.slot
    x.slot = copy.copy(x.slot)
    x[name] = new()
    x[name] = copy.copy(x[name])
    del x[name]; x[name] = new()
    x[name] = x.pop(name)
    x[index] = new()
    del x[index]
    x.popitem()
    x.clear()
    old = copy.copy(x); x.clear(); x.update(reversed(old.items()))
    old = [*x.values()]; x.clear(); x.update(zip("dcba", old))
    x.update(dict.fromkeys(range(rng.choice([1, 20]))))
    x.append(new())
    x.extend(range(99)); x[-100:] = [new()]
    x.insert(0, x.pop())
    x[:] = [new() for _ in x]
    """.strip().split("\n    ")
]


class Plainly:
    """What `Memory` does, in ordinary Python."""

    type_of, length = type, len

    def attribute(self, obj, name):
        return getattr(obj, name, MISSING)

    def item(self, container, key):
        return container.get(key, MISSING) if isinstance(container, dict) else container[key]

    def elements(self, container):
        return list(dict.keys(container) if isinstance(container, dict) else container)

    def values(self, mapping):
        return list(dict.values(mapping))


def walk(reader, obj, seed, visited):
    """Take a random way from an object, and return what is found as numbers, which keep nothing alive."""
    rng, found = random.Random(seed), []
    for _ in range(4):
        visited.append(obj)
        found += id(obj), id(cls := reader.type_of(obj))
        if issubclass(cls, dict | list | tuple):
            if (way := rng.randrange(8)) < 2:
                is_mapping = way and issubclass(cls, dict)
                return [*found, *map(id, reader.values(obj) if is_mapping else reader.elements(obj))]
            if way == 2 or not (issubclass(cls, dict) or reader.length(obj)):
                return [*found, reader.length(obj)]
            obj = reader.item(obj, rng.choice([*NAMES, 0]) if issubclass(cls, dict) else rng.choice([0, -1]))
        elif cls is not int and cls is not object and obj is not None:
            obj = reader.attribute(obj, "slot" if cls.__name__ == "Slotted" else "__dict__")
    return [*found, id(obj)]


def holding_tables(rng):
    """Change some objects at random, and count the times that a table holds."""
    bases = [type("Base", (), {"__slots__": ()}) for _ in range(2)]
    root_class = type("Root", (), {"__slots__": ("slot",)})
    slotted = [type("Slotted", (base, root_class), {"__slots__": ()}) for base in bases]
    ordinary = [type("Ordinary", (base,), {}) for base in bases]

    def new(depth=2):
        if not depth:
            return object()
        cls = rng.choice([*slotted, *ordinary, *ordinary, dict, OrderedDict, list, tuple, types.SimpleNamespace])
        children = {name: new(depth - 1) for name in rng.sample(NAMES, rng.randint(1, 3))}
        if issubclass(cls, dict | list | tuple):
            return cls(children if issubclass(cls, dict) else children.values())
        obj = cls()
        for name, child in children.items():
            if cls in slotted:
                root_class.slot.__set__(obj, child)
            else:
                setattr(obj, name, child)
        return obj

    root, count = new(3), 0
    for seed in range(20):
        memory, visited = Memory(layouts()), []
        try:
            expected = walk(memory, root, seed, visited)
        except Unprovable:
            continue
        words, kept = table(b"".join(memory.words)), memory.kept  # noqa: F841
        del memory
        for _ in range(12):
            scope = {"x": rng.choice(visited), "y": new(), "name": rng.choice(NAMES), "index": rng.randrange(3)}
            # What a change drops is then freed, and its address soon used again.
            visited.clear()
            with contextlib.suppress(AttributeError, LookupError, TypeError):
                exec(change := rng.choice(CHANGES), scope | {"new": new, "rng": rng, "bases": bases, "copy": copy})
            holds = native().fetch(words) is not False
            assert walk(Plainly(), root, seed, visited) == expected or not holds, change.co_filename
            count += holds
    return count


def test_a_table_that_holds_implies_what_was_read():
    examples = int(os.environ.get("GRADKILN_TEST_EXAMPLES", "60"))
    assert sum(holding_tables(random.Random(seed)) for seed in range(examples)) > 50 * examples
