"""One module per trainer format: byte layout, writer, reader and limits."""
