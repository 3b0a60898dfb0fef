"""Memory and programs on a CUDA device. All work goes to the default stream of the first device."""
