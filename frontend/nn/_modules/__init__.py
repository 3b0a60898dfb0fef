"""The classes that `gradkiln.nn` exports."""
