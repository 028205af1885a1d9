"""A document's scores: who gives them, computing those that the cache lacks, and the filters that read them."""
