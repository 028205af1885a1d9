"""Choosing a source's documents, and getting the chunks that hold them from the workers."""
