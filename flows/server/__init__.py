"""Finding, starting and talking to a Prefect server."""
