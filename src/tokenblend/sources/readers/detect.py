"""Chooses the reader for a file: by `format`, else by its content, since extensions mislead."""

import codecs
import dataclasses
import importlib
import io
import json
import re
from typing import IO, cast

import msgspec

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.readers import llmc_header
from tokenblend.sources.readers.streams import decompressed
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

# Each signature is long enough that no text matches it by chance: "PAR1", "BZh" or "ustar" alone may be words.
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


def reader_for(layout: Layout) -> Reader:
    return cast(Reader, importlib.import_module(f"tokenblend.sources.readers.{_READERS[layout.format]}"))


def probe(file: InputFile, stream: IO[bytes], reading: Reading, footers: Folder | None = None) -> Layout:
    """Find out how a file is stored, and where it can be cut."""
    opened = OpenFile(file, stream, Layout("streamed"), reading, footers=footers)
    if not file.options.get("streamed"):
        opened = dataclasses.replace(opened, layout=_layout_of(opened))
    if reading.records_field and opened.layout.format != "json":
        raise DataError(f"{file.shown} is not JSON, so `records_field` does not apply. Remove it.")
    return msgspec.structs.replace(opened.layout, read_ranges=reader_for(opened.layout).read_ranges(opened))


def _layout_of(opened: OpenFile) -> Layout:
    file, stated = opened.file, opened.reading.format
    head = read_bytes_between(opened.stream, 0, _HEAD_BYTES)
    if stated == "megatron":  # a .bin can start with anything
        return Layout(stated)
    if compression := compression_of(head):
        with decompressed(dataclasses.replace(opened, layout=Layout("", compression))) as stream:
            head = stream.read(_HEAD_BYTES)
    elif _ends_in_its_signature(file.name, head):
        raise DataError(f"{file.shown} is cut off: it has {len(head)} bytes. Copy or download it again, or remove it.")
    if binary := _binary_format(opened, head):
        if compression:
            raise DataError(f"{file.shown} is a {binary} file inside {compression}. Decompress it.")
        return Layout(binary)
    if head.startswith(bytes(16)) and not opened.reading.encoding:  # it would pass for UTF-32
        raise DataError(f"{file.shown} starts with NUL bytes, as a broken copy does. Copy or download it again.")
    encoding: str = json.detect_encoding(head)
    if opened.reading.encoding and encoding not in ("utf-8-sig", "utf-16", "utf-32"):  # these come from a mark
        encoding = codecs.lookup(opened.reading.encoding).name
    text = head.decode(encoding, "replace").lstrip("\ufeff")
    # No one `newline` mode will do: Windows line ends must become LF, and a CR inside a file with LF ends must stay.
    crlf = io.StringIO(text, newline=None).newlines in ("\r", "\r\n", ("\r", "\r\n"))
    return Layout(_text_format(opened, text), compression, encoding.removesuffix("-sig"), crlf)


def _ends_in_its_signature(name: str, head: bytes) -> bool:
    named_binary = COMPRESSED_NAME.search(name) or extension_of(name) == "parquet"
    return bool(named_binary) and len(head) < (10 if head.startswith(b"BZh") else 4)


def _binary_format(opened: OpenFile, head: bytes) -> str | None:
    """Name the file's binary format; None means text. A file is never read as anything but its stated format."""
    shown, stated, found = opened.file.shown, opened.reading.format, _binary_format_of(head)
    if not found and (reason := why_unsupported(head)):
        raise DataError(f"{shown} is {reason}.")
    if found == "llmc" and stated != "llmc":
        raise DataError(f"{shown} is an llm.c token shard. Add `format: llmc`.")
    if found and stated and found != stated:
        raise DataError(f"{shown} is a {found} file, but `format` says {stated}. Change `format`, or remove it.")
    if stated:
        return stated if stated in ("llmc", "parquet", "arrow") else None
    damaged_parquet = head.startswith(b"PAR1") and EXTENSIONS.get(extension_of(opened.file.name)) == "parquet"
    return "parquet" if damaged_parquet else found


def _first_json_value(text: str) -> str | None:
    """Return the first value, or all of `text` if it ends inside that value. None means that the value is broken."""
    try:
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    except json.JSONDecodeError as error:
        return text if len(text) - error.pos <= 16 or error.msg.startswith("Unterminated") else None
    except (ValueError, RecursionError):
        return None


def _text_format(opened: OpenFile, text: str) -> str:
    """Name the file's text format. People use `json` and `jsonl` for each other, so either takes both layouts."""
    file, stated = opened.file, opened.reading.format
    if stated in ("csv", "tsv", "text"):
        return stated
    named = "jsonl" if stated else EXTENSIONS.get(extension_of(file.name))
    text = text.lstrip()
    if opened.reading.records_field and text[:1] in "{[":
        return "json"
    if stated == "jsonl" and _first_json_value(text) is None:  # a bad first line, however it starts
        return stated
    if stated == "json" and text.startswith("{") and "\n" in (_first_json_value(text) or "").rstrip():
        return stated
    first, _, rest = text.partition("\n")
    field = json.dumps(opened.reading.delivered[0].split(".")[0], ensure_ascii=False)
    looks_like_json = re.match(r'(\[\s*)?\{\s*"', text) and (named != "text" or field in text)
    if named in ("csv", "tsv", "text") and not looks_like_json:
        return named
    if re.match(r"\[\s*([{\]\"]|\[\s*\{|$)", text):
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


def _first_match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)


def compression_of(head: bytes) -> str | None:
    return _first_match(_COMPRESSIONS, head)


def _binary_format_of(head: bytes) -> str | None:
    return "llmc" if llmc_header.is_shard(head) else _first_match(_FORMATS, head)


def why_unsupported(head: bytes) -> str | None:
    """Say what a file that no reader takes is, and what to do about it. `head` is decompressed already."""
    return _first_match(_UNSUPPORTED, head)
