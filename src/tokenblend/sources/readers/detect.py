"""The table of file types, and telling them apart by content, since extensions mislead."""

import codecs
import dataclasses
import importlib
import json
import re
from typing import IO, cast

import msgspec

from tokenblend.errors import DataError
from tokenblend.formats import llmc
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, read_range
from tokenblend.sources.readers.streams import compression_of, decompressed
from tokenblend.sources.segments import Layout, OpenFile, Reader
from tokenblend.store.options import Reading

# Imported on use: pyarrow and datasets would slow every worker's start.
_READERS = {
    "jsonl": "jsonl",
    "json": "json_values",
    "csv": "delimited",
    "tsv": "delimited",
    "text": "plain_text",
    "parquet": "parquet",
    "arrow": "arrow",
    "llmc": "llmc_shards",
    "megatron": "megatron_prefixes",
    "streamed": "streamed",
}
_HEAD_BYTES = 32 << 10
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_DATA = {
    b"version https://git-lfs": "a Git LFS pointer and not the data. Run `git lfs pull`, or use `hf_dataset`",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"MMIDIDX": "a Megatron index. Add `format: megatron` and `tokenized_with`",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Use zstd, gzip, xz or bz2",
}


def reader_for(layout: Layout) -> Reader:
    return cast(Reader, importlib.import_module(f"tokenblend.sources.readers.{_READERS[layout.format]}"))


def probe(file: InputFile, stream: IO[bytes], reading: Reading) -> Layout:
    opened = OpenFile(file, stream, Layout("streamed"), reading)
    if not file.options.get("streamed"):
        opened = dataclasses.replace(opened, layout=_sniff(opened))
    return msgspec.structs.replace(opened.layout, strands=reader_for(opened.layout).strands(opened))


def _sniff(opened: OpenFile) -> Layout:
    file, stated = opened.file, opened.reading.format
    head = read_range(opened.stream, 0, _HEAD_BYTES)
    if stated == "megatron":  # a .bin can start with anything
        return Layout(stated)
    if compression := compression_of(head):
        with decompressed(dataclasses.replace(opened, layout=Layout("", compression))) as stream:
            head = stream.read(_HEAD_BYTES)
    elif len(head) < 4 and (COMPRESSED_NAME.search(file.name) or extension_of(file.name) == "parquet"):
        raise DataError(f"{file.shown} is cut off: it has {len(head)} bytes. Copy or download it again, or remove it.")
    for start, what in _NOT_DATA.items():
        if head.startswith(start):
            raise DataError(f"{file.shown} is {what}.")
    if head[257:262] == b"ustar" or compression_of(head):
        raise DataError(f"{file.shown} is a tar archive, or is compressed twice. Unpack it.")
    if llmc.is_shard(head) and stated != "llmc":
        raise DataError(f"{file.shown} is an llm.c token shard. Add `format: llmc`.")
    binary = {b"PAR1": "parquet", b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow"}.get(head[:4])
    if binary == "arrow" and not head.startswith((b"ARROW1", b"\xff")):
        binary = None
    if binary := stated if stated in ("llmc", "parquet", "arrow") else binary:
        if compression:
            raise DataError(f"{file.shown} is a {binary} file inside {compression}. Decompress it.")
        return Layout(binary)
    encoding = _encoding(head, opened.reading.encoding)
    text = head.decode(encoding, "replace").lstrip("\ufeff")
    crlf = "\r" in text and "\n" not in text.replace("\r\n", "")
    return Layout(_text_format(opened, text), compression, encoding, crlf)


def _encoding(head: bytes, stated: str | None) -> str:
    if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        return marked
    if stated:
        return codecs.lookup(stated).name.removesuffix("-sig")
    zeros = tuple(byte == 0 for byte in head[:4])
    return {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}.get(zeros, "utf-8")  # type: ignore[arg-type]


def _text_format(opened: OpenFile, text: str) -> str:
    file, stated = opened.file, opened.reading.format
    if stated in ("csv", "tsv", "text"):
        return stated
    named = "jsonl" if stated else EXTENSIONS.get(extension_of(file.name))
    text = text.lstrip()
    first, _, rest = text.partition("\n")
    field = json.dumps(opened.reading.fields[0].split(".")[0], ensure_ascii=False)
    looks_like_json = re.match(r'(\[\s*)?\{\s*"', text) and (named != "text" or field in text)
    if named in ("csv", "tsv", "text") and not looks_like_json:
        return named
    if re.match(r"\[\s*([{\]\"]|$)", text):
        return "json"
    # A first record that goes on in the next line, or records that only a carriage return divides.
    if text.startswith("{") and (
        (rest.lstrip().startswith('"') and not first.rstrip().endswith("}")) or "}\r{" in first
    ):
        return "json"
    if named == "jsonl" or looks_like_json or not text:
        return "jsonl"
    if named:
        return named  # its own reader will say what is wrong with it
    raise DataError(
        f"Cannot tell what kind of file {file.shown} is. Set `format` (jsonl, json, parquet, arrow, csv, tsv, text, "
        "llmc or megatron), or leave the file out with a glob."
    )
