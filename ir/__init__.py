"""The SSA IR: types, graphs, op records, their text form and a NumPy interpreter. Internal."""
