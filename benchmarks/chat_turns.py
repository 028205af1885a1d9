"""Measures chat with loss masks on one core, beside `apply_chat_template` without masks.

    python benchmarks/chat_turns.py prose.jsonl [--tokenizer NAME] [--template qwen3]

The file gives the messages their words, from its field `text`. Templates come from the `trl` package. Speeds are
megabytes of JSON Lines per second of CPU time, from bytes to a finished chunk, and the best of three rounds.
"""

import argparse
import functools
import gc
import importlib.util
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.recipe import make_recipe
from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store

SEGMENT_BYTES = 1 << 20
BASELINE_SHARE = 8
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Search", "parameters": PARAMETERS}}]


def conversation(say: Callable[[float], str], length: int, with_tools: bool) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    while len(messages) < length:
        messages.append({"role": "user", "content": say(0.5)})
        if with_tools:
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": say(0.1)}}}
            messages.append({"role": "assistant", "content": say(0.9), "tool_calls": [call]})
            messages.append({"role": "tool", "content": say(1)})
        messages.append({"role": "assistant", "content": say(1.5)})
    return {"messages": messages[:length], **({"tools": TOOLS} if with_tools else {})}


def segment(records: Iterator[dict[str, Any]]) -> list[bytes]:
    lines, size = [], 0
    while size < SEGMENT_BYTES:
        lines.append(msgspec.json.encode(next(records)) + b"\n")
        size += len(lines[-1])
    return lines


def megabytes_per_second(work: Callable[[bytes], object], rounds: list[bytes]) -> float:
    speeds = []
    for data in rounds:
        start = time.process_time()
        work(data)
        speeds.append(len(data) / 1e6 / (time.process_time() - start))
    return max(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prose", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--template", default="qwen3")
    parser.add_argument("--message-chars", type=int, default=600, help="the mean size of a message")
    arguments = parser.parse_args()
    os.environ |= {"FASTOKENS_BPE_THREADS": "1", "RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    from transformers import AutoTokenizer

    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "this benchmark needs trl"
    template = (Path(trl.origin).parent / "chat_templates" / f"{arguments.template}.jinja").read_text()
    with arguments.prose.open() as lines:
        prose = " ".join(json.loads(line)["text"] for line in itertools.islice(lines, 5000))
    rng, theirs = random.Random(0), AutoTokenizer.from_pretrained(arguments.tokenizer)

    def say(share: float) -> str:
        chars = int(arguments.message_chars * share * rng.uniform(0.5, 1.5))
        return prose[(start := rng.randrange(len(prose) - chars)) : start + chars]

    def baseline(data: bytes) -> list[list[int]]:
        options: dict[str, Any] = {"chat_template": template, "return_dict": False}
        rows = map(json.loads, data.splitlines())
        return [theirs.apply_chat_template(row["messages"], tools=row.get("tools"), **options) for row in rows]

    with tempfile.TemporaryDirectory() as scratch:
        source = {"path": "unused.jsonl", "content_field": "messages", "chat_template": template}
        spec = load_spec({"tokenizer": arguments.tokenizer, "output_dir": scratch, "sources": [source]})
        pinned = pin_tokenizer(arguments.tokenizer, Store(Folder(scratch)), False)
        recipe = make_recipe(*spec.sources.values(), spec, pinned)
        ours = functools.partial(encode_segment, recipe=recipe, cross_check=False)
        gc.freeze()  # as a worker does; it has not even imported transformers
        print(f"{'messages':>8} {'tools':>5} {'with masks':>10} {'apply_chat_template':>19}   MB/s, {recipe.engine}")
        for length, with_tools in itertools.product((2, 10, 50), (False, True)):
            records = iter(functools.partial(conversation, say, length, with_tools), None)
            rounds = [segment(records) for _ in range(3)]
            samples = [b"".join(lines[: len(lines) // BASELINE_SHARE + 1]) for lines in rounds]
            assert ours(samples[0]).ids.tolist() == list(itertools.chain(*baseline(samples[0]))), "the ids differ"
            speeds = megabytes_per_second(ours, list(map(b"".join, rounds))), megabytes_per_second(baseline, samples)
            print(f"{length:>8} {'yes' if with_tools else 'no':>5} {speeds[0]:>10.1f} {speeds[1]:>19.1f}", flush=True)


if __name__ == "__main__":
    main()
