"""Finding a source's files, and cutting each into segments of records."""
