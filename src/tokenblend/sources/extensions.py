"""Tells a file's type from its name."""

import re

COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$", re.IGNORECASE)
EXTENSIONS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "txt": "text",
    "text": "text",
    "md": "text",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
}


def extension_of(name: str) -> str:
    stem = COMPRESSED_NAME.sub("", name.rpartition("/")[2].lower())
    return stem.rpartition(".")[2] if "." in stem else ""
