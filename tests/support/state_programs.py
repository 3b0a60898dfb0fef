"""Random programs that read Python state, and changes to that state. Eager mode, on a twin, is the oracle.

A number lies at the end of a chain of links. Each link is one way in which an object holds another, with several ways
to read and to write it. In the templates, `$` is the holder and `#` is what it holds.
"""

import random
import sys
import types
import warnings
from typing import NamedTuple
from unittest import mock

import gradkiln as gk
from gradkiln._capture.guarding import finding

PRELUDE = """
import abc, argparse, array, collections, contextlib, contextvars, copy, ctypes, dataclasses, enum, functools, heapq
import importlib, itertools, json, operator, sys, threading, types, typing, weakref
import numpy as np
import gradkiln as gk

fetch, kept = getattr, []

def keep(obj):
    kept.append(obj)
    return obj

def given(obj, **attributes):
    for name, value in attributes.items():
        setattr(obj, name, value)
    return obj

class Plain:
    def __init__(self, v): self.v = v
    def get(self): return self.v
    def scaled(self, name): return getattr(self, name)
    bound = functools.partialmethod(scaled, "v")
    @property
    def p(self): return self.v
    @p.setter
    def p(self, v): self.v = v
    def __call__(self): return self.v
    def __getitem__(self, key): return self.v
    def __iter__(self): yield self.v
    def __enter__(self): return self.v
    def __exit__(self, *exception): pass
    def __neg__(self): return self.v

class Child(Plain):
    def get(self): return super().get()
    @property
    def p(self): return super().p

class Slotted:
    __slots__ = ("v", "w")
    def __init__(self, v): self.v = v

@dataclasses.dataclass
class Data:
    v: object
    w: int = 0

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    v: object

class Forwarding:
    def __init__(self, v): vars(self)["table"] = {"v": v}
    def __getattr__(self, name):
        try: return vars(self)["table"][name]
        except KeyError: raise AttributeError(name) from None
    def __setattr__(self, name, v): self.table[name] = v

class AttrDict(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self

class Descriptor:
    def __get__(self, obj, cls): return obj.hidden[0]
    def __set__(self, obj, v): obj.hidden = [v]

class Described:
    v = Descriptor()

Named = collections.namedtuple("Named", "v w")

def matched(obj):
    match obj:
        case Data(v): return v
        case {"v": v}: return v
        case [v, *_]: return v

def entered(obj):
    with obj as v:
        return v

def unpacked(obj):
    v, *_ = obj
    return v

def looped(obj):
    for v in obj:
        return v

def caught(obj):
    try: return obj.absent
    except AttributeError: return obj.v

def in_class_body(obj):
    class Local:
        v = obj.v
    return Local.v

def closure(v):
    def get(): return v
    def put(new):
        nonlocal v
        v = new
    return given(get, put=put)

def with_default(v):
    return lambda v=v: v

def with_keyword(v):
    return lambda *, v=v: v

def dispatching(v):
    function = functools.singledispatch(lambda _: None)
    function.register(int, lambda _: v)
    return function

def cached(v):
    box = [v]
    return given(functools.cache(lambda *_: box[0]), box=box)

def refreshed(function, v):
    function.box[0] = v
    function.cache_clear()

def singleton(v):
    class Once(type):
        def __call__(cls): return cls.only
    return Once("Single", (), {"only": Plain(v)})

def module(v):
    made = types.ModuleType(f"{__name__}_{len(kept)}")
    exec("def get(): return v\\ndef put(new):\\n global v\\n v = new", vars(made))
    sys.modules[made.__name__] = keep(given(made, v=v))
    return made

def variable(v):
    (made := contextvars.ContextVar("made")).set(v)
    return made

def boxed(v):
    made = np.empty(2, object)
    made[0] = v
    return made

def layer(v):
    return given(gk.nn.Module(), v=v)

KEY = Plain(0)
"""


class Link(NamedTuple):
    make: str
    reads: tuple
    writes: tuple = ()
    # Whether it can hold only a number.
    is_last: bool = False


def link(make, reads, writes="", is_last=False):
    return Link(make, tuple(reads.split(" | ")), tuple(filter(None, writes.split(" | "))), is_last)


ATTRIBUTE = (
    "$.v | getattr($, 'v') | fetch($, 'V'.lower()) | operator.attrgetter('v')($) | caught($) | in_class_body($) | "
    "getattr($, 'absent', $.v) | functools.reduce(getattr, ['v'], $) | next(map(getattr, [$], 'v')) | "
    "eval('o.v', {'o': $}) | functools.partial(getattr, $)('v')"
)
IN_DICT = f"{ATTRIBUTE} | vars($)['v'] | $.__dict__.get('v') | dict(vars($))['v'] | object.__getattribute__($, 'v')"
SET_ATTRIBUTE = "setattr($, 'v', #) | $.v = #"
SET_IN_DICT = f"{SET_ATTRIBUTE} | vars($).update(v=#) | $.__dict__['v'] = #"
ENTRY = (
    "$['v'] | $.get('v') | $.get('absent', $['v']) | dict($)['v'] | {**$}['v'] | list($.values())[0] | matched($) | "
    "next(iter($.items()))[1] | $[next(iter($))] | operator.itemgetter('v')($) | (lambda v, **_: v)(**$) | "
    "[$[k] for k in $ if k == 'v'][0] | ($['v'] if 'v' in $ else 0) | copy.copy($)['v']"
)
SET_ENTRY = "$['v'] = # | $.update(v=#) | $.update([('v', #)]) | operator.setitem($, 'v', #)"
ELEMENT = (
    "$[0] | $[-2] | $[len($) - 2] | unpacked($) | looped($) | next(iter($)) | list($)[0] | [*$][0] | matched($) | "
    "next(zip($, 'a'))[0] | list(reversed($))[1] | (lambda v, _: v)(*$) | next(itertools.chain($)) | "
    "next(enumerate($))[1] | next(itertools.chain.from_iterable([$])) | next(v for v in $)"
)
SLICED = f"{ELEMENT} | $[:1][0] | ($ + $)[2] | $[::-1][1]"
LINKS = [
    link(
        "Plain(#)",
        f"{IN_DICT} | $.get() | $.p | $() | $[0] | entered($) | (-$) | looped($) | $.bound() | copy.copy($).v | "
        "Plain.get($) | operator.methodcaller('get')($) | Plain.p.fget($) | Plain.p.__get__($) | list($)[0]",
        f"{SET_IN_DICT} | $.p = #",
    ),
    link("Child(#)", "$.get() | $.p | super(Child, $).get()", SET_IN_DICT),
    link("Slotted(#)", f"{ATTRIBUTE} | copy.copy($).v | Slotted.v.__get__($)", SET_ATTRIBUTE),
    link("Data(#)", f"{IN_DICT} | matched($) | dataclasses.replace($, w=1).v", SET_IN_DICT),
    link("Frozen(#)", ATTRIBUTE, "object.__setattr__($, 'v', #)"),
    link("Forwarding(#)", ATTRIBUTE, SET_ATTRIBUTE),
    link("given(Described(), v=#)", ATTRIBUTE, SET_ATTRIBUTE),
    link("AttrDict(v=#)", "$.v | $['v'] | $.get('v')", "$.v = # | $['v'] = #"),
    link("types.SimpleNamespace(v=#)", f"{IN_DICT} | copy.copy($).v", SET_IN_DICT),
    link("argparse.Namespace(v=#)", IN_DICT, SET_IN_DICT),
    link("given(threading.local(), v=#)", "$.v | getattr($, 'v') | vars($)['v']", SET_ATTRIBUTE),
    link("given(lambda: 0, v=#)", "$.v | vars($)['v']", SET_IN_DICT),
    link("given(gk.zeros(1), v=#)", "$.v | getattr($, 'v')", SET_ATTRIBUTE),
    link("given(Exception(), v=#)", "$.v", SET_ATTRIBUTE),
    link("layer(#)", "$.v | getattr($, 'v') | gk.nn.Sequential($)[0].v", SET_ATTRIBUTE),
    link("type('Made', (), {'v': [#]})", "$.v[0] | $().v[0] | type('Sub', ($,), {}).v[0]", "$.v = [#]"),
    link("type('Meta', (type,), {'v': [#]})('Made', (), {})", "$.v[0]", "type($).v = [#] | $.v = [#]"),
    link("singleton(#)", "$().v", "$().v = # | $.only = Plain(#)"),
    link(
        "module(#)",
        "$.v | $.get() | vars($)['v'] | importlib.import_module($.__name__).v | sys.modules[$.__name__].v | "
        "__import__($.__name__).v | $.get.__globals__['v']",
        f"{SET_IN_DICT} | $.put(#)",
    ),
    link("{'v': #, 'w': 0}", f"{ENTRY} | $.copy()['v'] | $.setdefault('v', 0) | dict.get($, 'v')", SET_ENTRY),
    link("collections.OrderedDict(v=#, w=0)", ENTRY, SET_ENTRY),
    link("collections.defaultdict(int, v=#)", ENTRY, SET_ENTRY),
    link("collections.UserDict(v=#)", ENTRY, SET_ENTRY),
    link("collections.ChainMap({}, {'v': #})", "$['v'] | $.get('v') | dict($)['v']", "$['v'] = #"),
    link("given(Plain(0), d=(d := {'v': #}), v=types.MappingProxyType(d))", "$.v['v'] | $.v.get('v')", "$.d['v'] = #"),
    link("given(Plain(0), d=(d := {'v': #}), v=d.values())", "list($.v)[0] | looped($.v)", "$.d['v'] = #"),
    link("{KEY: #}", "$[KEY] | $.get(KEY) | list($.values())[0]", "$[KEY] = #"),
    link("{(1, 'a'): #}", "$[1, 'a'] | $.get((1, 'A'.lower()))", "$[1, 'a'] = #"),
    link("{id(KEY): #}", "$[id(KEY)]", "$[id(KEY)] = #"),
    link("{Frozen(1): #}", "$[Frozen(1)]", "$[Frozen(1)] = #"),
    link("weakref.WeakKeyDictionary({KEY: #})", "$[KEY] | $.get(KEY)", "$[KEY] = #"),
    link("[#, 0]", f"{SLICED} | $.copy()[0]", "$[0] = # | $[:1] = [#] | $[-2] = # | ($.pop(0), $.insert(0, #))"),
    link("[#, *map(Plain, range(70))]", "$[0] | list($)[0] | [v for v in $][0]", "$[0] = #"),
    link(
        "[Plain(0) for _ in range(70)] + [Plain(#)]",
        "$[70].v | [p.v for p in $][70]",
        "$[70].v = # | $[70] = Plain(#)",
    ),
    link("(#, 0)", SLICED),
    link("Named(#, 0)", f"{SLICED} | $.v | $._asdict()['v'] | $._replace(w=1).v"),
    link("collections.deque([#, 0])", ELEMENT, "$[0] = # | ($.popleft(), $.appendleft(#))"),
    link("collections.UserList([#, 0])", "$[0] | looped($) | list($)[0]", "$[0] = #"),
    link("{Plain(#)}", "looped($).v | max($, key=id).v", "looped($).v = # | ($.clear(), $.add(Plain(#)))"),
    link("closure(#)", "$() | $.__closure__[0].cell_contents | next(itertools.starmap($, [()]))", "$.put(#)"),
    link("with_default(#)", "$() | $.__defaults__[0]", "$.__defaults__ = (#,)"),
    link("with_keyword(#)", "$()", "$.__kwdefaults__['v'] = #"),
    link("gk.no_grad()(closure(#))", "$()", "$.put(#)"),
    link("gk.compile(closure([#]))", "$.__wrapped__()[0]", "$.__wrapped__.put([#])"),
    link("functools.partial(lambda v: v, v=#)", "$() | $.keywords['v']", "$.keywords['v'] = #"),
    link("Plain(#).get", "$() | $.__self__.v", "$.__self__.v = #"),
    link("[#].__getitem__", "$(0) | next(map($, [0]))", "$.__self__[0] = #"),
    link("{'v': #}.get", "$('v') | next(map($, 'v'))", "$.__self__['v'] = #"),
    link("dispatching(#)", "$(1) | $.dispatch(int)(1)", "$.register(int, (lambda v: lambda _: v)(#))"),
    link("cached(#)", "$() | $(1, 'a') | $(KEY) | $((KEY, 2))", "refreshed($, #)"),
    link("weakref.ref(keep(Plain(#)))", "$().v", "$().v = #"),
    link("weakref.proxy(keep(Plain(#)))", "$.v | $.get() | $[0] | $()", "$.v = #"),
    link("variable(#)", "$.get() | $.get(0)", "$.set(#)"),
    link("boxed(#)", "$[0] | $.tolist()[0] | $.item(0) | looped($)", "$[0] = #"),
    link("enum.Enum('Made', {'A': Plain(#)})", "$.A.value.v | $['A'].value.v | looped($).value.v", "$.A.value.v = #"),
    link(
        "gk.utils.data.Subset([0, #], [1])",
        "$[0] | $.dataset[$.indices[0]]",
        "$.dataset[1] = # | $.dataset = [0, #]",
    ),
    link(
        "gk.utils.data.DataLoader([#], batch_size=None, collate_fn=lambda v: v)",
        "looped($) | list($)[0]",
        "$.dataset[0] = #",
    ),
    link("contextlib.nullcontext(#)", "entered($)", "$.enter_result = #"),
    link("np.array([#, 0])", "int($[0]) | int($.sum()) | int(np.max($)) | $.tolist()[0]", "$[0] = # | $.fill(#)", True),
    link("np.ma.array([#, 9], mask=[0, 1])", "int($.sum()) | int($.max())", "$[0] = # | $[1] = #", True),
    link("array.array('q', [#])", "$[0] | sum($) | $.tolist()[0]", "$[0] = #", True),
    link("bytearray([# % 256])", "$[0] | sum($) | int.from_bytes($)", "$[0] = # % 256", True),
    link("ctypes.c_long(#)", "$.value", "$.value = #", True),
    link("(ctypes.c_long * 2)(#)", "$[0] | sum($)", "$[0] = #", True),
    link(
        "[[#], [0]]",
        "max($)[0] | sum(sum($, [])) | sorted($)[1][0] | json.loads(json.dumps($))[0][0]",
        "$[0][0] = #",
        True,
    ),
    link(
        "[#, 1000]",
        "min($) | heapq.nsmallest(1, $)[0] | int(np.prod($)) | len(str($) * $[0])",
        "heapq.heapreplace($, #)",
        True,
    ),
    link(
        "{'v': #}",
        "int('{v}'.format(**$)) | int('%(v)d' % $) | int(f'{$}'[6:-1]) | copy.deepcopy($)['v']",
        SET_ENTRY,
        True,
    ),
    link("{#}", "min($) | sum($) | sum(n for n in range(200) if n in $)", "($.clear(), $.add(#))", True),
    link(
        "dict.fromkeys(range(#))",
        "len($) | max($) | len($.keys())",
        "($.clear(), $.update(dict.fromkeys(range(#))))",
        True,
    ),
    link("[0] * #", "len($) | $.count(0) | sum(1 for _ in $)", "$[:] = [0] * #", True),
    link(
        "types.SimpleNamespace(v=#)",
        "int(repr($)[12:-1]) | int('{0.v}'.format($)) | sum(n for n in range(200) if $ == types.SimpleNamespace(v=n))",
        SET_IN_DICT,
        True,
    ),
    link("Data(#)", "dataclasses.asdict($)['v'] | copy.deepcopy($).v | int(repr($)[7:-6])", SET_IN_DICT, True),
    link(
        "{'v': str(#)}",
        "int($['v']) | int(''.join($.values())) | int(list({$['v']: 0})[0]) | int(f\"{$['v']}\") | int($['v'] + '') | "
        "int($['v'][:]) | int(''.join(c for c in $['v'])) | sum(n for n in range(200) if str(n) == $['v'])",
        "$['v'] = str(#)",
        True,
    ),
]  # fmt: skip
# How the function comes by the first holder: its parameters, the expression, and how it is made and called.
ROOTS = [
    ("x", "ROOT", "function = body", "x"),
    ("x", "globals()['ROOT']", "function = body", "x"),
    ("x, root", "root", "function = body", "x, ROOT"),
    ("x, *, root", "root", "function = body", "x, root=ROOT"),
    ("x, batch", "batch['root']", "function = body", "x, {'root': ROOT, 'name': str(len(kept))}"),
    ("x, box", "box[0]", "function = functools.partial(body, box=BOX)", "x"),
    ("self, x", "self.box[0]", "function = type('Net', (gk.nn.Module,), {'forward': body, 'box': BOX})()", "x"),
]


def _fill(template, holder, held=""):
    # The placeholders are replaced at once, since what they stand for may contain them.
    return "".join({"$": holder, "#": held}.get(character, character) for character in template)


class Program(NamedTuple):
    source: str
    call: str
    changes: tuple
    read: str


def generate(seed):
    """Return a program of one to three links, which may itself write to the last, and changes at every depth."""
    choose, numbers = random.Random(seed), iter(range(2, 200))
    chain = [choose.choice([link for link in LINKS if not link.is_last]) for _ in range(choose.randrange(3))]
    chain.append(choose.choice(LINKS))

    def made(depth):
        return f"({_fill(chain[depth].make, '', made(depth + 1))})" if depth < len(chain) else str(next(numbers))

    def steps(root, depth, reads):
        return [f"o0 = {root}", *(f"o{n + 1} = {_fill(reads[n], f'o{n}')}" for n in range(depth))]

    parameters, root, definition, arguments = choose.choice(ROOTS)
    plain = [link.reads[0] for link in chain]
    body, last = steps(root, len(chain), [choose.choice(link.reads) for link in chain]), len(chain) - 1
    # To change a library's own state within the call is only warned of.
    is_repeatable = chain[last].writes and not chain[last].make.startswith(("cached", "dispatching"))
    if is_repeatable and choose.random() < 0.3:
        held = choose.choice([f"(o{last + 1} % 100 + 1)", "7"])
        body.insert(
            choose.choice([-1, len(body)]) if held == "7" else len(body),
            _fill(choose.choice(chain[last].writes), f"o{last}", held),
        )
    body.append(f"return x * o{last + 1}" if choose.random() < 0.1 else f"return o{last + 1}")
    source = "\n    ".join([f"def body({parameters}):", *body]) + f"\nBOX = [ROOT := {made(0)}]\n{definition}\n"
    changes = [f"BOX[0] = ROOT = {made(0)}"]
    for depth, link in enumerate(chain):
        for write in choose.sample(link.writes, min(2, len(link.writes))):
            changes.append("\n".join([*steps("ROOT", depth, plain), _fill(write, f"o{depth}", made(depth + 1))]))
    choose.shuffle(changes)
    read = "\n".join([*steps("ROOT", len(chain), plain), f"state = o{len(chain)}"])
    return Program(source, f"result = function({arguments})", tuple(changes), read)


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def _run(program, name, wrap):
    """Return each call's result and the state after it."""
    scope, seen = vars(types.ModuleType(name)), []
    try:
        exec(_PRELUDE, scope := dict(scope))
        exec(compile(program.source, "<program>", "exec"), scope)
        scope |= {"function": wrap(scope["function"]), "x": gk.ones(())}
        for change in ("", *program.changes):
            exec(change, scope)
            # The third call may take the shortcut, and so may the first after the next change.
            for _ in range(3):
                exec(f"{program.call}\n{program.read}", scope)
                seen.append((float(scope["result"]), scope["state"]))
    finally:
        for module in [module for module in sys.modules if module.startswith(f"{name}_")]:
            del sys.modules[module]
    return seen


def check(seed):
    """Compiled must equal eager after every change, with no warning. Return whether any change had an effect."""
    program = generate(seed)
    try:
        expected = _run(program, __name__, lambda function: function)
        with warnings.catch_warnings(), mock.patch.object(finding, "_BULK", 64):
            warnings.simplefilter("error", gk.UncheckedWarning)
            warnings.simplefilter("ignore", gk.RetraceWarning)
            # With `dynamic=True`, even the first trace takes the numbers within arguments as symbolic.
            found = _run(program, __name__, gk.compile(dynamic=random.Random(~seed).choice([None, True])))
        assert found == expected
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}:", program.source, *(f"then:\n{c}" for c in program.changes)]))
        raise
    return len(set(expected)) > 1
