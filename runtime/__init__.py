"""Memory, threads, and loading and running compiled programs. Internal."""
