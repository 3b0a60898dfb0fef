"""Where graphs run and data lies. Each device has a `Backend`, and `compile_graph` turns a graph into native code."""
