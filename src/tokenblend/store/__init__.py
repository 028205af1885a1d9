"""The stored format: its layout, its records, and the fields of every key."""
