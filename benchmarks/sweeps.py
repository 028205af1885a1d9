"""Times a sweep of 64 variants beside one blend that holds the same tokens, both over cached chunks."""

import shutil

from bench import HEADLINE, row
from corpus import KINDS

_VARIANTS, _BUDGET = 64, "100M"


def _disk_bytes(*folders):
    """Count a file with several links once."""
    files = (file.lstat() for folder in folders for file in folder.rglob("*"))
    return sum({status.st_ino: status.st_blocks * 512 for status in files}.values())


def sweep(bench):
    sources = [{"name": kind, "path": str(bench.corpus.copies_of(kind)), "weight": 1} for kind in KINDS]
    keys = {"tokenizer": HEADLINE, "validation": {"tokens": "100k"}}
    store, flags = bench.work / "tokenblend-store", ("--variants", _VARIANTS)

    def from_chunks(*arguments, **more):
        for made in ("tokenized", "merged", "origins", "published", "memos/selections", "memos/selects", "../out"):
            shutil.rmtree(store / made)
        measured = bench.tokenblend(sources, *arguments, **keys, **more)
        assert not any(source["chunks_tokenized"] for source in measured.result["sources"])
        measured.disk = _disk_bytes(bench.work) - _disk_bytes(store / "chunks", store / "tokenizers")
        return measured

    bench.cache_tokenizer(HEADLINE)
    first = bench.tokenblend(sources, "sweep", *flags, target_tokens=_BUDGET, **keys)
    caps = {source["name"]: source["cap"] for source in first.result["sources"]}
    one = bench.median(lambda: from_chunks(weights=caps, target_tokens=sum(caps.values())))
    row(f"one blend at the sweep's caps, {one.result['tokens'] / 1e6:,.0f}M tokens", one, f"{one.disk / 1e6:,.0f} MB")
    many = bench.median(lambda: from_chunks("sweep", *flags, target_tokens=_BUDGET))
    note = f"{many.seconds / one.seconds:.2f}x its time; {many.disk / one.disk:.2f}x its disk, without the chunks"
    row(f"a sweep of {_VARIANTS} variants of {_BUDGET} tokens", many, note)
    row("the same sweep, nothing changed", bench.tokenblend(sources, "sweep", *flags, target_tokens=_BUDGET, **keys))
