"""Writes the ops on complex tensors as ops on their real and imaginary parts, which is all that gradkiln has."""
