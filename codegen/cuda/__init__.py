"""The CUDA back end: schedules that write Python kernels, which numba compiles to PTX or simulates."""
