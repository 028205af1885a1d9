"""Finds a source's files, and cuts each into segments of records."""
