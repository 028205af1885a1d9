"""One module for each trainer's format: its writer, its reader and its advice. `format` says what one provides."""
