"""The `tokenblend` command."""
