"""`compile`: trace a call, guard what it read, and replay what it did."""
