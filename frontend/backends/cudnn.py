"""The flags of cuDNN, in a module because programs import them as one. They change nothing."""

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled"]

allow_tf32 = enabled = True
benchmark = deterministic = False
