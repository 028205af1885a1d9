"""The steps of the DAG, free of Prefect: resolve, tokenize, merge, export, assemble."""
