"""Programs that must give PyTorch eager's results. Each takes a library `T`, and `jit` to wrap its function in."""
