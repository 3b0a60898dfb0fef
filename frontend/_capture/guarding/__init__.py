"""Guarding: finds what a traced call depended on, and checks later calls against it."""
