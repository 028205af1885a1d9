"""Runs the teacher and the scorers, in process or on a vLLM server. Only `forward`, in a worker, imports torch."""
