"""Runs tokenblend and its baselines in a scratch folder, and prints the rows of the results."""

import contextlib
import filecmp
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from measure import measure, warm

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADLINE = "HuggingFaceTB/SmolLM3-3B"
HERE = Path(__file__).parent
TOKENBLEND = [sys.executable, "-m", "tokenblend.cli.main"]


class Bench:
    def __init__(self, corpus, scratch, repeats, checkout=HERE.parent):
        self.corpus, self.scratch, self.repeats = corpus, Path(scratch), repeats
        self.work, self.cache = self.scratch / "work", self.scratch / "cache"
        self._cached_tokenizers = set()
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "TOKENBLEND_"))
        }
        self.env |= {
            "PREFECT_HOME": str(self.scratch / "prefect"),
            "TOKENBLEND_CACHE": str(self.cache),
            "PYTHONPATH": f"{Path(checkout).absolute()}/src:{os.environ.get('PYTHONPATH', '')}".rstrip(":"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def empty(self):
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir(parents=True)

    def empty_cache(self):
        shutil.rmtree(self.cache, ignore_errors=True)
        self._cached_tokenizers.clear()

    def cache_tokenizer(self, tokenizer):
        """Put a tokenizer in the per-user cache, and its download in the Hub's. Leaves the store empty."""
        if tokenizer not in self._cached_tokenizers:
            self.empty()
            self.tokenblend([self.head(self.corpus.text())], "plan", tokenizer=tokenizer)
            self._cached_tokenizers.add(tokenizer)
        self.empty()

    def tokenblend(self, sources, command="run", *flags, **keys):
        entries = [one if isinstance(one, dict) else {"path": str(one)} for one in sources]
        blend = {"tokenizer": GPT2, "output_dir": "out", "workers": 2, **keys, "sources": entries}
        (self.work / "blend.yaml").write_text(yaml.safe_dump(blend))
        measured = measure([*TOKENBLEND, command, self.work / "blend.yaml", *flags, "--json"], self.env)
        measured.result = json.loads(measured.stdout)
        return measured

    def median(self, once):
        """The last run, whose files are still there, with the figures of the median one."""
        return self.in_turns({None: once})[None]

    def in_turns(self, contenders):
        """As `median`, for each by its name. They take turns, so that a slow minute hits them alike."""
        rounds = [{name: once() for name, once in contenders.items()} for _ in range(self.repeats)]
        for name, last in rounds[-1].items():
            middle = sorted((runs[name] for runs in rounds), key=lambda run: run.seconds)[self.repeats // 2]
            last.seconds, last.cpu_seconds = middle.seconds, middle.cpu_seconds
        return rounds[-1]

    @contextlib.contextmanager
    def serving(self, tokenizer):
        """`run` finds this server and starts none."""
        blend = {"tokenizer": tokenizer, "output_dir": "idle", "sources": [{"path": str(self.corpus.text())}]}
        (path := self.scratch / "idle.yaml").write_text(yaml.safe_dump(blend))
        command = [*TOKENBLEND, "serve", path, "--port", "0"]
        env = self.env | {"PREFECT_LOGGING_LEVEL": "WARNING"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as server:
            try:
                if not any(b"Serving" in line for line in server.stdout):
                    raise SystemExit("`tokenblend serve` did not start.")
                yield
            finally:
                server.terminate()

    def cold(self, *sources, **keys):
        """Run from an empty store, with the tokenizer in the per-user cache."""
        self.cache_tokenizer(keys.get("tokenizer", GPT2))
        warm(*(one["path"] if isinstance(one, dict) else one for one in sources))
        return self.median(lambda: self.empty() or self.tokenblend(sources, **keys))

    def first_use(self, *sources, **keys):
        """Run from an empty store and an empty per-user cache."""
        warm(*sources)
        return self.median(lambda: self.empty() or self.empty_cache() or self.tokenblend(sources, **keys))

    def baseline(self, method, path, tokenizer=GPT2, *more):
        warm(path)
        for leftover in self.scratch.glob("baseline*"):
            leftover.unlink()
        arguments = [method, tokenizer, path, self.scratch / "baseline", *more]
        return measure([sys.executable, HERE / "baselines.py", *arguments], self.env)

    def copy(self, files):
        """With a flush to disk, as tokenblend does for what it publishes."""
        warm(*files)
        (target := self.scratch / "copy").mkdir()
        measured = measure(["sh", "-c", 'cp --reflink=never "$@" "$0" && sync "$0"/*', target, *files])
        shutil.rmtree(target)
        return measured

    def same_bytes(self, ours):
        [prefix] = ours.result["sources"][0]["train"]
        same = all(
            filecmp.cmp(f"{prefix}{suffix}", self.scratch / f"baseline{suffix}", False) for suffix in (".bin", ".idx")
        )
        return "same bytes" if same else "OTHER BYTES"

    def head(self, path, lines=100):
        """A file so small that preparing it is all start-up."""
        with path.open("rb") as file:
            (tiny := self.scratch / f"tiny-{path.name}").write_bytes(b"".join(file.readline() for _ in range(lines)))
        return tiny


def row(case, measured, note=""):
    memory = f"{measured.largest_mb:,.0f} / {measured.together_mb:,.0f} MB" if measured.largest_mb else ""
    print(f"| {case} | {measured.seconds:.1f} s | {memory} | {note} |", flush=True)


def size(path):
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def bins(measured):
    return [f"{prefix}.bin" for source in measured.result["sources"] for prefix in source["train"]]
