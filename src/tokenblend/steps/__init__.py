"""The steps of the DAG, free of Prefect. `step` says what one is. None imports another."""
