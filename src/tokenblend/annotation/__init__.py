"""Has a teacher compute what its cache lacks of a merged source, and writes the table that says where all of it is."""
