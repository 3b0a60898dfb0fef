"""Passes: each takes a graph and returns a new one. Internal."""
