"""The `gradkiln` command. Only the command line is public."""
