"""The release's number, where every layer can reach it."""

VERSION = "0.4.0"
