"""Finding a source's files."""
