"""Stored traces: their files, and what can be told from one. Needs no torch."""
