"""The Prefect flow, and the servers and deployments that run it."""
