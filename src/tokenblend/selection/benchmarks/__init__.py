"""Finding the items of benchmarks in documents."""
