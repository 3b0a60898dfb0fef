"""The CPU back end: explicit vectors for any target, compiled by LLVM."""
