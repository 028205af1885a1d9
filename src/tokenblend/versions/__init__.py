"""Writing a version, publishing it, and saying what it was made from and how it differs from another."""
