"""A user's function: pinned by the driver without running it, and called in any process."""
