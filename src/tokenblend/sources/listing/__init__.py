"""Finds a source's files."""
