"""Dumps: the stages of one program as text, JSON, DOT or a page."""
