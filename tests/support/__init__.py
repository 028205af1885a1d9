"""What the tests share: sample text, a project folder, and readers written from the trainers' rules."""

import functools
import hashlib
import json
import os
import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import yaml

from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.fs.folder import Folder
from tokenblend.run.context import make_context
from tokenblend.run.locked import open_locked
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store
from tokenblend.store.records import SEAL, encode_record

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 50256
CASES = Path(__file__).parents[1] / "cases"
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tokenblend"]
_WORDS = [
    "river",
    "stone",
    "lantern",
    "copper",
    "meadow",
    "winter",
    "harbour",
    "thistle",
    "engine",
    "violet",
    "marble",
    "quiet",
    "under",
    "over",
    "seven",
    "carries",
    "follows",
    "opens",
    "naïve",
    "中文",
    "données",
    "42",
    "3.14",
    "(and)",
    "it's\n",
]


def texts(count, tag="doc", words=30):
    """Distinct documents that start with their tag and number."""
    rng = random.Random(tag)
    return [
        f"{tag} {n} " + " ".join(rng.choices(_WORDS, k=rng.randint(words // 3, words * 5 // 3))) for n in range(count)
    ]


def jsonl(rows):
    records = ({"text": row} if isinstance(row, str) else row for row in rows)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


@functools.cache
def reference(name=GPT2):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def expected_ids(documents, name=GPT2):
    """What the defaults should make of texts, for a tokenizer that adds nothing itself."""
    tokenizer = reference(name)
    return [
        [*ids, tokenizer.eos_token_id] for ids in tokenizer(list(documents), split_special_tokens=True)["input_ids"]
    ]


def read_prefix(prefix):
    """The documents of a Megatron dataset, read without tokenblend's own reader."""
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, sequences, bounds = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * sequences + 8 * bounds)
    ids = np.fromfile(f"{prefix}.bin", {4: "<i4", 8: "<u2"}[code])
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    starts = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences) // ids.itemsize
    assert lengths.sum() == len(ids)
    return [ids[start : start + length].tolist() for start, length in zip(starts, lengths, strict=True)]


def ids_of(source, split="train"):
    return [ids for prefix in getattr(source, split) for ids in read_prefix(prefix)]


def texts_of(source, split="train", name=GPT2):
    return reference(name).batch_decode([ids[:-1] for ids in ids_of(source, split)]) if getattr(source, split) else []


def digest(result):
    """One hash of every token file of a result, or of `--json`'s form of it."""
    sources = result["sources"] if isinstance(result, dict) else map(vars, result.sources)
    prefixes = [prefix for source in sources for prefix in source["train"] + source["valid"]]
    assert prefixes
    files = (Path(prefix + suffix).read_bytes() for prefix in prefixes for suffix in (".bin", ".idx"))
    return hashlib.sha256(b"".join(files)).hexdigest()


def rewrite_record(path, fields):
    """Store an edited record or manifest as tokenblend would have, with a checksum that holds."""
    Path(path).write_bytes(encode_record({name: value for name, value in fields.items() if name != SEAL}))


class InThisProcess:
    """A backend that lets a test patch the code that workers run."""

    def __init__(self, count=2):
        self.count = count

    def submit(self, function, *arguments, preload=None):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def is_loss(self, error):
        return False

    def close(self):
        pass


def run_steps(blend, only=(), force=False, backend=InThisProcess, **overrides):
    """Run the product's DAG in line, without Prefect. `backend=None` uses what the blend asks for."""
    context = make_context(load_spec(blend, overrides), only, force, backend)
    return run_with(context, lambda: run_dag(context, InLine()))


def locked_steps(version, blend=None, **overrides):
    spec, locked = open_locked(str(version), overrides, blend and load_spec(blend))
    context = make_context(spec, backend=InThisProcess, locked=locked)
    return run_with(context, lambda: run_dag(context, InLine()))


def sweep_steps(blend, variants=None, weights=None, seed=None, around=None, **overrides):
    spec = as_sweep(load_spec(blend, overrides), variants, weights, seed, around)
    context = make_context(spec, backend=InThisProcess)
    return run_with(context, lambda: run_dag(context, InLine()))


class Tokenizers:
    """Real tokenizers, saved to folders and pinned once: pinning takes seconds, and each test has its own store."""

    def __init__(self, root):
        self.root, self.store = root, root / "store"

    def folder(self, name=GPT2):
        folder = self.root / name.replace("/", "--")
        if not folder.exists():
            reference(name).save_pretrained(folder)
            pin_tokenizer(str(folder), Store(Folder(str(self.store))), False)
        return str(folder)

    def seed(self, store):
        shutil.copytree(self.store, store, dirs_exist_ok=True, copy_function=_link_if_missing)


def _link_if_missing(source, target):
    if not os.path.exists(target):
        os.link(source, target)


class Project:
    """A user's folder: data, blend.yaml, out/ and the store beside it."""

    def __init__(self, root, tokenizers):
        self.root, self.tokenizers = Path(root), tokenizers
        self.out, self.store = self.root / "out", self.root / "tokenblend-store"

    def another(self, name):
        (self.root / name).mkdir()
        return Project(self.root / name, self.tokenizers)

    def write(self, name, content):
        """`content` is bytes, or rows for a JSONL file. Returns the absolute path."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
        return str(path)

    def blend(self, *sources, tokenizer=GPT2, file="blend.yaml", **keys):
        """Write a blend file. A source is a path or an entry; each gets weight 1 unless it says otherwise."""
        entries = [{"weight": 1, **(one if isinstance(one, dict) else {"path": str(one)})} for one in sources]
        entries = [{key: value for key, value in one.items() if (key, value) != ("weight", None)} for one in entries]
        if not os.path.isabs(tokenizer):
            tokenizer = self.tokenizers.folder(tokenizer)
        if self.tokenizers.store.exists():
            self.tokenizers.seed(self.store)
        data = {"tokenizer": tokenizer, "output_dir": "out", **keys, "sources": entries}
        return self.write(file, yaml.safe_dump(data, sort_keys=False).encode())

    def attempt(self, *sources, only=(), force=False, backend=InThisProcess, **keys):
        return run_steps(self.blend(*sources, **keys), only, force, backend)

    def run(self, *sources, **keys):
        result = self.attempt(*sources, **keys)
        assert result.status == "complete", [result.error, *(source.error for source in result.sources)]
        return result

    def source(self, source, **keys):
        return self.run(source, **keys).sources[0]

    def error(self, *sources, **keys):
        result = self.attempt(*sources, **keys)
        assert result.status == "failed"
        return result.error or next(source.error for source in result.sources if source.error)

    def cli(self, *arguments, env=None, timeout=300):
        command = [*COMMAND, *map(str, arguments)]
        environment = os.environ | (env or {})
        return subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, timeout=timeout)

    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())
