"""The watcher: finds the Python state that a traced call reads and writes, and undoes the writes.

TorchDynamo interprets bytecode symbolically. The watcher instead lets CPython run the call, and looks at each
instruction and its operands just before it executes. What it notes becomes the guards and the replay.

Take this function, whose `config` and `log` are globals:

    def step(x):
        log.append(x * config.scale)

1. `events` reports that its frame starts. `watcher` asks `trust` whose code that is. The user's is *watched*.
2. For each instruction, `bytecode` says which slots of the stack are its operands, `stack` reads them, and the method
   of that kind of instruction in `instructions` is called.
3. `LOAD_GLOBAL config` reads a *place*: one variable, attribute or entry (`holders`). `state` notes the place with what
   it held, and gives that object a `Ref` (`refs`): it is now *reached*, and counts as *from outside* the call. An
   object without a `Ref` was made by the call, and needs no guard.
4. `LOAD_ATTR scale` goes through `attributes`, which reads each place that Python's own lookup would.
5. `*` starts one of gradkiln's ops, which is not watched. Its operands are *handed* to it: `handing` reads all that
   such code could look at, down to a `Depth`.
6. `log.append` is native code. `calls` and `natives` work out which, and `containers` knows that it only appends.
   `writes` notes that before it happens. Native code of which less is known goes to `foreign`.
7. At the end, `changes` takes the element out of `log` again, and returns an `Appending` for each call to repeat.

One rule keeps compiled calls from going stale: what watched code reads is guarded, and so is all that it hands to other
code or gets from it. What cannot be guarded, such as the time of day, is a *doubt*, of which the user is warned.

`objects` classifies objects without running their code, `activation` is the record of one watched frame, `recalls`
covers cached functions, and `garbage` keeps finalisers out of the call. Before it touches a place, `state` claims it
against other threads (see `runtime/claims.py`).
"""
