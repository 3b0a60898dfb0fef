"""Recording: runs a function on stand-ins for its tensors, and gives its graph. It knows nothing of guards."""
