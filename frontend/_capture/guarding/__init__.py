"""Guarding: finds what a traced call depended on, and checks later calls against it.

1. `watched` traces the call under the watcher (`watching/`), which notes all that it reads.
2. `finding` and `reads` turn those notes into records: `guards` and `tensor_guards`, on `sources`. `inputs` adds those
   on addresses.
3. `merging` makes the records fewer.
4. `writing` and `script` make one Python function of them, which calls `checks` for what is more than an expression.
5. When a guard fails, that function returns a `miss`, which the guard's record explains with the help of `showing`.
6. Once a trace is used often, `shortcut/` lets native code check the state that stays the same.
"""
