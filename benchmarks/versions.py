"""What a version's record of its inputs costs, and the memory of `diff`: python benchmarks/versions.py"""

import gzip
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from tokenblend.fs.folder import Folder
from tokenblend.hashing import mix
from tokenblend.sources.listing.recorded import find_again, record_listing
from tokenblend.sources.listing.source import list_source
from tokenblend.spec.model import Entry
from tokenblend.store.inputs import Inputs
from tokenblend.store.layout import Store
from tokenblend.tools import diff

FILES, BLOCK = 30_000, 1 << 18


def timed(label, work):
    began = time.process_time()
    result = work()
    print(f"{label}: {time.process_time() - began:.2f} s of CPU")
    return result


def common_documents(each):
    """Two versions that share every other document."""

    def blocks():
        for side in (0, 1):
            for start in range(0, each, BLOCK):
                block = np.empty(min(BLOCK, each - start), diff._TAGGED)
                block["id"], block["tag"] = mix(np.arange(start, start + len(block), dtype="<u8") << side), 2 + side
                yield block

    common = timed(f"diff of 2 x {each:,} documents", lambda: diff._count_common(blocks(), 2 * each))
    print(f"  {common[None]:,} in common, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def record(root):
    for number in range(FILES):
        (folder := root / f"data/crawl-{number // 1000:02d}").mkdir(parents=True, exist_ok=True)
        (folder / f"part-{number:05d}.jsonl").write_text('{"text": "%s"}\n' % ("a" * (number % 997)))
    entry, store = Entry(path=[str(root / "data")]), Store(Folder(str(root / "store")))
    listing, _ = timed(f"listing {FILES:,} files, as every run does", lambda: list_source(entry, store, []))
    packed = timed("recording them", lambda: record_listing(listing))
    print(f"  {len(packed.line):,} bytes")
    files = Inputs(None, {packed.key: gzip.decompress(packed.line)}).files
    timed("finding them again", lambda: find_again([files(packed.key)], entry.path, entry, store))


if __name__ == "__main__":
    for documents in (2_000_000, 20_000_000):
        common_documents(documents)
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
