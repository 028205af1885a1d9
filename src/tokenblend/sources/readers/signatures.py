"""Recognizes binary files by their first bytes.

Each signature is long enough that a text cannot match it by chance: "PAR1", "BZh" or "ustar" alone may be words.
"""

import re

from tokenblend.sources.readers import llmc_header

# xopen has its own detection, but it misses pzstd's files, takes any "BZh" for bzip2, and does not say what it found.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zX",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_FORMATS = {"parquet": rb"PAR1\x15", "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_UNSUPPORTED = {
    "a Git LFS pointer and not the data. Run `git lfs pull`, or use `hf_dataset`": (
        rb"version https://git-lfs\S+\s+(ext-\S+ \S+\s+)*oid sha256:\S+\s+size \d+\s*\Z"
    ),
    "a zip archive or a spreadsheet. Unpack it, or save it as CSV": rb"PK\x03\x04.[\0\x03]",
    "a Megatron index. Add `format: megatron` and `tokenized_with`": rb"MMIDIDX\0\0",
    "compressed with LZ4. Use zstd, gzip, xz or bz2": rb"\x04\x22\x4d\x18",
    "a tar archive. Unpack it": rb".{257}ustar(\x0000|  \0)",
    "compressed twice. Decompress it once": b"|".join(_COMPRESSIONS.values()),
}


def _first_match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)


def compression_of(head: bytes) -> str | None:
    return _first_match(_COMPRESSIONS, head)


def binary_format_of(head: bytes) -> str | None:
    return "llmc" if llmc_header.is_shard(head) else _first_match(_FORMATS, head)


def why_unsupported(head: bytes) -> str | None:
    """Say what a file that no reader takes is, and what to do about it. `head` is decompressed already."""
    return _first_match(_UNSUPPORTED, head)
