"""Work to interrupt. Each scene starts from something published, and knows what an undisturbed run makes of it."""

import hashlib
import json
import os
import shutil

import pytest

from support import jsonl, run_steps, sweep_steps, texts
from tokenblend.errors import TokenblendError, explaining
from tokenblend.sources.readers.streams import zstd
from tokenblend.tools.copy import copy
from tokenblend.tools.verify import verify

_TIMED = ("manifest.json", "report.html")


class Plain:
    """A blend that needs tokenizing, merging, an export and publishing."""

    has_workers = True

    def __init__(self, project, documents):
        self.project, self.documents = project, documents
        self.arguments = ["run", self.write_blend()]
        self.folders = [folder for folder in (project.out, project.store) if folder.exists()]
        for folder in self.folders:
            shutil.copytree(folder, f"{folder}.before", symlinks=True)
        self.old = self.versions()
        assert self.run() is None
        self.new, self.clean = self.versions(), self.contents()
        assert self.new != self.old

    def sources(self):
        a = {"path": self.project.write("a.jsonl", texts(self.documents, "a", words=300)), "weight": 2}
        return a, self.project.write("b.jsonl.zst", zstd.compress(jsonl(texts(self.documents // 2, "b", words=300))))

    def blend(self, *sources, **keys):
        self.project.run(self.project.write("old.jsonl", texts(60)))
        return self.project.blend(*sources, validation={"documents": 3}, workers=2, **keys)

    def write_blend(self):
        return self.blend(*self.sources(), outputs=["megatron", "llmq"])

    def steps(self):
        return run_steps(self.arguments[1])

    def run(self):
        """Do the work in this process, and give its error."""
        result = self.steps()
        self.chunks_tokenized = sum(source.chunks_tokenized for source in result.sources)
        return result.error or next((source.error for source in result.sources if source.error), None)

    def has_begun(self):
        return True

    def reset(self):
        for folder in self.folders:
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}.before", folder, symlinks=True)

    def versions(self):
        """Give each output folder's version. It must be intact, as must all that the folder's own list names."""
        found = {}
        for current in self.project.out.glob("**/current"):
            verdict = verify(str(current))
            assert not verdict.problems
            found[current.parent] = verdict.version
        for top in self.project.out.glob("**/data_blend.txt"):
            assert all(os.path.exists(f"{prefix}.idx") for prefix in top.read_text().split()[1::2])
        return found

    def contents(self):
        files = [*self.project.out.rglob("*"), *self.project.store.glob("merged/**/*")]
        return {
            file: os.readlink(file) if file.is_symlink() else hashlib.sha256(file.read_bytes()).digest()
            for file in files
            if (file.is_symlink() or file.is_file()) and file.name not in _TIMED and not file.name.endswith(".tmp")
        }

    def check_what_a_reader_sees(self):
        seen = self.versions()
        assert seen.keys() >= self.old.keys()
        assert all(version in (self.old.get(folder), self.new[folder]) for folder, version in seen.items())
        return "new" if seen == self.new else "old"

    def _chunks(self):
        return {(file, file.stat().st_ino) for file in self.project.store.glob("chunks/*/*/[!.]*")}

    def check_a_rerun(self):
        """It gives the clean bytes, and tokenizes no chunk that was stored."""
        before = self._chunks()
        assert self.run() is None
        assert (self.versions(), self.contents()) == (self.new, self.clean)
        assert before <= (after := self._chunks()) and self.chunks_tokenized == len(after - before)
        assert not verify(str(self.project.out)).problems


class Masks(Plain):
    """Every way to leave documents out, and loss masks."""

    def write_blend(self):
        write, rows = self.project.write, texts(self.documents, "a", words=300)
        earlier = self.project.run(write("earlier.jsonl", rows[:5]), output_dir="earlier").output_dir
        scored = write("a.jsonl", [{"text": text, "score": number % 4} for number, text in enumerate(rows + rows[:9])])
        pairs = write("b.jsonl", [{"q": "Go on.", "a": text} for text in texts(self.documents // 2, "b", words=300)])
        return self.blend(
            {"path": scored, "where": "score > 0", "min_document_tokens": 200},
            {"path": pairs, "prompt_field": "q", "response_field": "a"},
            dedup="exact",
            after=earlier,
            exclude=["0123456789abcdef"],
            decontaminate=[{"path": write("benchmark.jsonl", rows[5:8])}],
            outputs=["hf"],
        )


class Exports(Plain):
    """Every export, in several shards where it has them."""

    def write_blend(self):
        tokens = self.documents * 1500
        shards = {name: {"shard_tokens": tokens // 4} for name in ("llmc", "llmq", "nanotron", "olmo_core")}
        outputs = shards | {"packed_parquet": {"seq_length": 2048}, "hf": {}}
        return self.blend(*self.sources(), target_tokens=tokens, outputs=outputs)


class Stages(Plain):
    def write_blend(self):
        tokens = self.documents * 200
        stages = [
            {"name": "main", "target_tokens": tokens},
            {"name": "end", "target_tokens": tokens, "weights": {"b": 9}},
        ]
        return self.blend(*self.sources(), stages=stages, outputs=["megatron", "llmq"])


class Sweep(Plain):
    """Its variants are published one by one, and its index lists only those that are."""

    def __init__(self, project, documents):
        super().__init__(project, documents)
        self.arguments = ["sweep", self.arguments[1], "--variants", 3]

    def write_blend(self):
        return self.blend(*self.sources(), target_tokens=self.documents * 200, outputs=["megatron", "llmq"])

    def steps(self):
        return sweep_steps(self.arguments[1], variants=3)

    def versions(self):
        found, sweep = super().versions(), self.project.out / "sweep"
        if (sweep / "index.json").exists():
            listed = json.loads((sweep / "index.json").read_text())["variants"]
            assert [one["version"] for one in listed] == [found[sweep / f"run-00{number}"] for number in range(3)]
        return found


class Copy:
    """A copy of a blend with stages. It opens only when it is whole."""

    has_workers = False

    def __init__(self, project, documents):
        Stages(project, documents)
        self.project, self.target = project, project.root / "copy"
        self.arguments = ["copy", project.out, self.target]
        assert self.run() is None
        self.clean = self.contents()

    def run(self):
        try:
            with explaining():
                copy(*map(str, self.arguments[1:]))
        except TokenblendError as error:
            return str(error)

    def has_begun(self):
        return self.target.exists()

    def reset(self):
        shutil.rmtree(self.target)

    def contents(self):
        return {
            file: hashlib.sha256(file.read_bytes()).digest() for file in self.target.rglob("[!.]*") if file.is_file()
        }

    def check_what_a_reader_sees(self):
        if (self.target / "manifest.json").exists():
            assert not verify(str(self.target)).problems
            return "new"
        with pytest.raises(TokenblendError):
            verify(str(self.target))
        return "old"

    def check_a_rerun(self):
        assert self.run() is None
        assert self.contents() == self.clean and not verify(str(self.target)).problems


SCENES = {scene.__name__.lower(): scene for scene in (Plain, Masks, Exports, Stages, Sweep, Copy)}
