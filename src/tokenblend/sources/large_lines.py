"""The lines of a very large segment, as a table that is sorted by length has. They are worked through in blocks."""

import io
import tempfile
from collections.abc import Iterator

import xxhash

from tokenblend.limits import LIMITS


class SpooledLines(tempfile.SpooledTemporaryFile[bytes]):
    """JSON Lines that move to a temporary file once they are more than one block."""

    def __init__(self) -> None:
        super().__init__(LIMITS.large_segment_bytes, prefix="tokenblend-")

    def __del__(self) -> None:
        self.close()

    def whole(self) -> bytes:
        self.seek(0)
        return self.read()

    def checksum(self) -> str:
        """Give the `hashing.checksum` of the whole."""
        digest = xxhash.xxh3_128()
        for _, block in blocks_of(self):
            digest.update(block)
        return digest.hexdigest()


def is_large(data: bytes | SpooledLines) -> bool:
    return (len(data) if isinstance(data, bytes) else data.seek(0, io.SEEK_END)) > LIMITS.large_segment_bytes


def blocks_of(data: bytes | SpooledLines) -> Iterator[tuple[int, bytes]]:
    """Yield each block of whole lines, with the number of lines before it. A usual segment is one block."""
    if not is_large(data):
        yield 0, data if isinstance(data, bytes) else data.whole()
        return
    stream, lines = io.BytesIO(data) if isinstance(data, bytes) else data, 0
    stream.seek(0)
    while block := stream.read(LIMITS.line_group_bytes) + stream.readline():
        yield lines, block
        lines += block.count(b"\n")
