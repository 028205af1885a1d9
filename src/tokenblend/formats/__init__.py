"""Writes and reads the trainers' formats. Each has one module: byte layout, writer, reader and limits."""
