"""Turning records into documents: their text, their token ids and their loss masks."""
