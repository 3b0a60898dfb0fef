"""A program as a C library: the runtime in C, the tables that describe the program to it, the header and an example."""
