"""Times the `records` export of tokens that are stored already, beside a plain parse and rewrite of the same rows."""

import itertools
import shutil
import sys

from bench import SMOL, row, size
from measure import measure, warm

_REWRITE = """
import json, os, sys
with open(sys.argv[1], "rb") as rows, open(sys.argv[2], "w") as out:
    for line in rows:
        out.write(json.dumps(json.loads(line), ensure_ascii=False) + "\\n")
    out.flush()
    os.fsync(out.fileno())
"""


def records(bench, megabytes):
    """Text at the given size, and chat, which takes far longer to tokenize, at a twentieth of it."""
    text = _head(bench, bench.corpus.ten_copies(), megabytes)
    _time(bench, "text", text, {}, {}, ("jsonl", "parquet"))
    chat = _head(bench, bench.corpus.chat(), megabytes / 20)
    _time(bench, "chat", chat, {"content_field": "messages"}, {"tokenizer": SMOL}, ("jsonl",))


def _head(bench, path, megabytes):
    with path.open("rb") as lines, (head := bench.scratch / f"head-{path.name}").open("wb") as file:
        file.writelines(itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, lines))
    return head


def _time(bench, kind, path, source, keys, formats):
    def export(path, format):
        for folder in ("out", "tokenblend-store/exports", "tokenblend-store/gathered"):
            shutil.rmtree(bench.work / folder, ignore_errors=True)
        warm(path)
        outputs = {"records": {"format": format, "fields": ["id"]}}
        return bench.tokenblend([{"path": str(path), **source}], outputs=outputs, **keys)

    def rewrite():
        warm(path)
        return measure([sys.executable, "-c", _REWRITE, path, bench.scratch / "rewritten"])

    bench.empty()
    tiny = bench.head(path)
    for tokenized in (tiny, path):
        bench.tokenblend([{"path": str(tokenized), **source}], outputs=["megatron"], **keys)
    start, plain = bench.median(lambda: export(tiny, "jsonl")), bench.median(rewrite)
    row(f"{kind}, {size(path)}: `json` parse and rewrite", plain, f"{plain.all_cpu_seconds:.1f} s of CPU")
    for format in formats:
        ours = bench.median(lambda format=format: export(path, format))
        cpu_seconds = sum(ours.cpu_seconds.values()) - sum(start.cpu_seconds.values())
        note = f"start-up ({start.seconds:.1f} s) + {(ours.seconds - start.seconds) / plain.seconds:.1f}x the time"
        row(f"the same: `records` as {format}", ours, f"{note}, {cpu_seconds / plain.all_cpu_seconds:.1f}x the CPU")
