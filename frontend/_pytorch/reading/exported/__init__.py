"""From a module, an exported program or its file to the records of `_pytorch/exported/`."""
