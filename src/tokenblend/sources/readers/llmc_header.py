"""The header of llm.c's token shards: 256 little-endian int32, which begin with magic, version and token count."""

import struct
from dataclasses import dataclass

import numpy as np

from tokenblend.errors import DataError

HEADER_BYTES = 1024


@dataclass(frozen=True)
class Variant:
    magic: int
    version: int
    dtype: str


VARIANTS = {"gpt2": Variant(20240520, 1, "<u2"), "llama3": Variant(20240801, 7, "<u4")}


def is_shard(head: bytes) -> bool:
    return any(head.startswith(struct.pack("<i", variant.magic)) for variant in VARIANTS.values())


def header(variant: Variant, tokens: int) -> bytes:
    return struct.pack("<3i", variant.magic, variant.version, tokens).ljust(HEADER_BYTES, b"\0")


def parse_header(path: str, head: bytes, size_bytes: int) -> tuple[Variant, int]:
    """Check a shard's header, and give its variant and its token count."""
    if len(head) < HEADER_BYTES or not is_shard(head):
        raise DataError(f"{path} is not an llm.c shard: it lacks a 1024-byte header with magic 20240520 or 20240801.")
    magic, version, tokens = struct.unpack_from("<3i", head)
    variant = next(variant for variant in VARIANTS.values() if variant.magic == magic)
    if version != variant.version:
        raise DataError(f"{path} has version {version}, and shards with magic {magic} have {variant.version}.")
    if size_bytes != (expected := HEADER_BYTES + tokens * np.dtype(variant.dtype).itemsize):
        raise DataError(
            f"{path} has {size_bytes:,} bytes where its header implies {expected:,}. "
            "It is cut off or damaged: download it again."
        )
    return variant, tokens
