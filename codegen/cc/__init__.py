"""A compiler from a small subset of C11 to LLVM text, so that gradkiln's native runtime needs no toolchain.

| It has | It refuses |
| --- | --- |
| Integers, `bool`, pointers, arrays, structs, enums, typedefs | Floats, unions, bit-fields, `volatile` |
| Every operator but the comma; braced and designated initialisers | Compound literals, arrays of variable length |
| `if`, `while`, `do`, `for`, `break`, `continue` | `switch`, `goto`, types and statics within functions |
| Calls through pointers, and to variadic functions | Structs as arguments or results, variadic definitions |
| `_Atomic` integers, `_Alignas` on members | Access to an atomic other than through `<stdatomic.h>` |
| `#include`, `#ifdef`, `#ifndef`, `#pragma once`, plain `#define` | `#if`, macros with parameters |

The data model is LP64, `char` is signed, and `static inline` functions are always inlined. `libc.h` stands in for every
system header. Valid C either means what it does to gcc or raises `CompileError`. Not all invalid C is noticed (`const`
is ignored, for one), so the tests also give every source to gcc.

`driver.py` is the way in. A file goes through `preprocessor.py` and pycparser to `unit.py`, which lowers it.
"""
