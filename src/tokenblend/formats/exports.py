"""The table of export formats. Each is a module of this package, named as in `outputs`."""

import importlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, Protocol, cast

from tokenblend.formats.documents import Document, Export
from tokenblend.store.exports import Shard

SIGNATURES = {b"\x88\xd8\x34\x01": "llmc", b"\xa1\xd9\x34\x01": "llmc", b"BIN.": "llmq", b"PAR1": "packed_parquet"}
"""The first four bytes of each format's files."""


class ExportFormat(Protocol):
    CARRIES_MASKS: bool

    def write(self, export: Export, options: Any, split: str, documents: Iterable[Document]) -> None: ...

    def read(self, path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]: ...

    def trainer_arguments(self, options: Any, folder: str, shards: list[Shard]) -> list[str]: ...

    def problems(self, options: Any, trainer: Any, shards: list[Shard]) -> Iterator[str]:
        """What would stop the trainer from loading these shards, and what to change."""


def export_format(name: str) -> ExportFormat:
    return cast(ExportFormat, importlib.import_module(f"tokenblend.formats.{name}"))
