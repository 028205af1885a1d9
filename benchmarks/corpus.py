"""Benchmark inputs: about 234 MB of real text from Debian packages, and the same text in other shapes.

The packages are downloaded with apt-get and unpacked, never installed. Everything is made once and kept.
"""

import gzip
import html
import itertools
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet
from isal import igzip

from tokenblend.sources.readers import llmc_header
from tokenblend.sources.readers.streams import zstd

# Kind of text: its packages, and its files under usr/share.
KINDS = {
    "prose": (["linux-doc-6.1", "python3.11-doc"], "doc/*/html/_sources/**/*.txt"),
    "reference": (["dict-gcide", "dict-wn"], "dictd/*.dict.dz"),
    "multilingual": (["debian-handbook"], "doc/debian-handbook/html/*/*.html"),
    "code": (["golang-1.19-src"], "go-1.19/**/*.go"),
}


def _whole_texts(packages, pattern):
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=scratch, check=True, capture_output=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, scratch], check=True)
        for file in sorted(Path(scratch, "usr/share").glob(pattern)):
            if file.is_symlink() or not file.is_file():
                continue
            text = (gzip.open if file.suffix == ".dz" else open)(file, "rb").read().decode(errors="replace")
            yield (
                html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]+>", "", text))
                if file.suffix == ".html"
                else text
            )


def _like_web_pages(text, rng):
    """Whole lines, gathered to log-normal lengths with a median of 2.7 kB."""
    lines, room = [], rng.lognormvariate(7.9, 1.0)
    for line in text.splitlines(keepends=True):
        lines.append(line)
        room -= len(line)
        if room <= 0:
            yield "".join(lines)
            lines, room = [], rng.lognormvariate(7.9, 1.0)
    yield "".join(lines)


def _line(id, **fields):
    return json.dumps({"id": id, **fields}, ensure_ascii=False).encode() + b"\n"


class Corpus:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)

    def once(self, name, make):
        path = self.folder / name
        if not path.exists():
            make(unfinished := path.with_name(f"{name}.unfinished"))
            unfinished.rename(path)
        return path

    def from_lines(self, name, lines):
        def make(path):
            with path.open("wb") as file:
                file.writelines(lines())

        return self.once(name, make)

    def texts(self, path):
        with path.open("rb") as file:
            yield from (json.loads(line)["text"] for line in file)

    def kind(self, kind):
        def lines():
            rng = random.Random(kind)
            pages = (page for text in _whole_texts(*KINDS[kind]) for page in _like_web_pages(text, rng) if page.strip())
            return (_line(f"{kind}-{number}", text=page) for number, page in enumerate(pages))

        return self.from_lines(f"{kind}.jsonl", lines)

    def text(self):
        return self.from_lines("text.jsonl", lambda: (self.kind(kind).read_bytes() for kind in KINDS))

    def ten_copies(self):
        """The copies differ in their ids, so that no chunk repeats."""
        data = self.text().read_bytes
        return self.from_lines(
            "text-x10.jsonl", lambda: (data().replace(b'{"id": "', b'{"id": "%d-' % n) for n in range(10))
        )

    def copies_of(self, kind):
        """About 500 MB of one kind. Each copy's texts start with its number, so that none is a duplicate."""
        data = self.kind(kind).read_bytes()
        copies = (data.replace(b'"text": "', b'"text": "%d ' % n) for n in range(1 + 500_000_000 // len(data)))
        return self.from_lines(f"{kind}-copies.jsonl", lambda: copies)

    def zstd(self):
        return self.from_lines("text.jsonl.zst", lambda: [zstd.compress(self.text().read_bytes())])

    def gzip(self):
        return self.from_lines("text.jsonl.gz", lambda: [igzip.compress(self.text().read_bytes())])

    def parquet(self):
        def make(path):
            table = pyarrow.json.read_json(self.text(), pyarrow.json.ReadOptions(block_size=16 << 20))
            pyarrow.parquet.write_table(table, path, row_group_size=1000)

        return self.once("text.parquet", make)

    def chat(self):
        """The prose, cut into two to six turns."""

        def lines():
            for number, text in enumerate(self.texts(self.kind("prose"))):
                turns = 2 * (1 + number % 3)
                cuts = itertools.pairwise(len(text) * turn // turns for turn in range(turns + 1))
                messages = [
                    {"role": ("user", "assistant")[n % 2], "content": text[a:b]} for n, (a, b) in enumerate(cuts)
                ]
                yield _line(number, messages=messages)

        return self.from_lines("chat.jsonl", lines)

    def small_files(self, count):
        def make(folder):
            lines = self.text().read_bytes().split(b"\n")[:-1]
            for number in range(count):
                file = folder / f"{number // 1000:02d}/{number:05d}.jsonl"
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(
                    b"\n".join(lines[len(lines) * number // count : len(lines) * (number + 1) // count]) + b"\n"
                )

        return self.once(f"files-{count}", make)

    def one_line_documents(self):
        """5 million short records, of about as many bytes in all as `text`."""

        def lines():
            pieces = (text[at : at + 30] for text in self.texts(self.text()) for at in range(0, len(text), 30))
            for piece in itertools.islice(pieces, 5_000_000):
                yield json.dumps({"text": piece}, ensure_ascii=False).encode() + b"\n"

        return self.from_lines("one-line.jsonl", lines)

    def shards(self, merged_bin):
        """A GPT-2 .bin as llm.c shards of 100M tokens."""

        def make(folder):
            folder.mkdir(exist_ok=True)
            ids = np.roll(np.fromfile(merged_bin(), "<u2"), 1)
            for number, start in enumerate(range(0, len(ids), 10**8), 1):
                shard = ids[start : start + 10**8]
                (folder / f"train_{number:06d}.bin").write_bytes(
                    llmc_header.header(llmc_header.VARIANTS["gpt2"], len(shard)) + shard.tobytes()
                )

        return self.once("shards", make)
