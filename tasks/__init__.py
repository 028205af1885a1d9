"""Prefect tasks: retries, the Cached state and artifacts around the engine's steps."""
