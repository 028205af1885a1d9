"""Experiments over many blends: sweeps, and fits of their losses."""
