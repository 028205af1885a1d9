"""One module per file type. Each cuts a file into segments of JSON Lines or of token ids."""
