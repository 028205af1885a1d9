"""The steps of the DAG, free of Prefect. Each takes the context and earlier steps' results, and returns its own."""
