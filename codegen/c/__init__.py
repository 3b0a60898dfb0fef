"""A program as a C library: its interface in LLVM, and the header and example that go with it."""
