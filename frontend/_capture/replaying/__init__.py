"""Replaying: around each run of the program, does again what the traced call did in Python."""
