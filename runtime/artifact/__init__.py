"""The file that holds an exported program. docs/artifacts.md specifies it."""
