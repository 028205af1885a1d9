"""The promises, over random blends that filter, deduplicate, exclude and run in stages.

What a blend should hold is worked out here from the rows that were written, with `transformers` and Python's sets.
"""

import csv
import gzip
import io
import os
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support import InThisProcess, Project, digest, expected_ids, ids_of, jsonl, locked_steps, texts
from tokenblend.tools.copy import copy
from tokenblend.tools.trace import Version, trace_document
from tokenblend.tools.verify import verify

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_chunks")]
# Shrinking a failure would take many minutes.
random_blends = settings(max_examples=int(os.environ.get("RANDOM_BLENDS", 8)), phases=[Phase.generate])
QUESTION = "If a baker sells every third loaf before noon and keeps two for her cousin, how many remain at dusk today?"


def _parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), row_group_size=20)
    return buffer.getvalue()


def _csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), ["text", "score"])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


SAVERS = {"jsonl": jsonl, "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)), "parquet": _parquet, "csv": _csv}


def id_of(text):
    return xxhash.xxh3_64_hexdigest(text.encode())


@dataclass
class Case:
    files: list[list[tuple[str, int]]]
    """For each source, its files' types and rows."""
    least_score: int | None
    least_tokens: int | None
    excludes: bool
    decontaminates: bool
    dedup: str | None
    sampling: str
    validation: dict | None
    seed: int

    def write(self, project):
        """Write sources that share some texts, and repeat some. Gives them, and the blend's other keys."""
        rng, self.rows, sources = random.Random(self.seed), {}, []
        for number, files in enumerate(self.files):
            for place, (kind, count) in enumerate(files):
                own = texts(count, f"s{number}f{place}")
                chosen = [*own, *rng.sample(own, 3), *rng.sample(texts(12, "common"), 6), f"{own[0]} {QUESTION}"]
                rows = [{"text": text, "score": rng.randrange(5)} for text in rng.sample(chosen, len(chosen))]
                self.rows[project.write(f"s{number}/{place}.{kind}", SAVERS[kind](rows))] = rows
            sources.append({"path": str(project.root / f"s{number}"), "weight": number + 1})
        every = sorted({row["text"] for rows in self.rows.values() for row in rows})
        self.ids = dict(zip(every, map(tuple, expected_ids(every)), strict=True))
        self.text_of = {ids: text for text, ids in self.ids.items()}
        self.excluded = rng.sample(every, 9) * self.excludes
        benchmarks = [{"path": project.write("benchmark.jsonl", [QUESTION])}] * self.decontaminates
        own_keys = {
            "where": self.least_score and f"score >= {self.least_score}",
            "min_document_tokens": self.least_tokens,
        }
        keys = {
            "exclude": [id_of(text) for text in self.excluded] or None,
            "decontaminate": benchmarks or None,
            **{name: getattr(self, name) for name in ("dedup", "sampling", "validation", "seed")},
        }
        return [source | _given(own_keys) for source in sources], _given(keys)

    def fate(self, row):
        reasons = {
            "filtered": row["score"] < (self.least_score or 0),
            "too_short": len(self.ids[row["text"]]) < (self.least_tokens or 0),
            "excluded": row["text"] in self.excluded,
            "contaminated": self.decontaminates and QUESTION in row["text"],
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def rows_of(self, source):
        return [row for path, rows in self.rows.items() if Path(path).parent.name == source.name for row in rows]

    def allowed(self, source):
        return Counter(row["text"] for row in self.rows_of(source) if not self.fate(row))

    def held(self, source, split="train"):
        """Exact: this fails for tokens that are not those of a row."""
        return Counter(self.text_of[tuple(ids)] for ids in ids_of(source, split))

    def all_held(self, blend, split="train"):
        return sum((self.held(source, split) for source in blend.sources), Counter())

    def check(self, blend):
        """Only allowed rows, none more often than the input or `dedup` permit, and none that is held out."""
        for source in blend.sources:
            assert self.held(source) + self.held(source, "valid") <= self.allowed(source)
            assert source.tokens == sum(map(len, ids_of(source)))
        trained = self.all_held(blend)
        assert not trained & self.all_held(blend, "valid")
        assert not self.dedup or max(trained.values()) == 1


def _given(keys):
    return {key: value for key, value in keys.items() if value is not None}


_files = st.lists(st.tuples(st.sampled_from(list(SAVERS)), st.integers(60, 250)), min_size=1, max_size=2)
cases = st.builds(
    Case,
    files=st.lists(_files, min_size=2, max_size=3),
    least_score=st.sampled_from([2, 1, None]),
    least_tokens=st.sampled_from([30, None]),
    excludes=st.sampled_from([True, False]),
    decontaminates=st.sampled_from([True, False]),
    dedup=st.sampled_from(["exact", None]),
    sampling=st.sampled_from(["spread", "quick"]),
    validation=st.sampled_from([{"documents": 3}, {"tokens": 200}, {"fraction": 0.1}, None]),
    seed=st.integers(0, 99),
)


def tokenized(result):
    return sum(source.chunks_tokenized for source in result.sources)


@random_blends
@given(case=cases, caps=st.lists(st.integers(10, 9000), min_size=2, max_size=2, unique=True).map(sorted))
def test_accounted_never_twice_nested_and_stable(tmp_path_factory, tokenizers, case, caps):
    project = Project(tmp_path_factory.mktemp("random"), tokenizers)
    sources, keys = case.write(project)
    project.run(*(source["path"] for source in sources))
    full, small, large = (project.run(*sources, target_tokens=cap, **keys) for cap in (None, *caps))
    for blend in (full, small, large):
        case.check(blend)
        assert tokenized(blend) == 0 and case.all_held(blend, "valid") == case.all_held(full, "valid")

    allowed = sum(map(case.allowed, full.sources), Counter())
    assert {*case.all_held(full), *case.all_held(full, "valid")} == set(allowed)
    for source in full.sources:
        rows, dropped = case.rows_of(source), dict(source.dropped)
        left_out = dropped.pop("duplicate", 0) + dropped.pop("in_validation", 0)
        assert (source.records, dropped) == (len(rows), Counter(filter(None, map(case.fate, rows))))
        assert left_out == (case.allowed(source) - case.held(source) - case.held(source, "valid")).total()

    # With dedup, what a later source can have depends on what the earlier ones take.
    for one, other, whole in list(zip(small.sources, large.sources, full.sources, strict=True))[
        : 1 if case.dedup else None
    ]:
        assert case.held(one) <= case.held(other) <= case.held(whole)
        assert min(one.cap, whole.tokens) <= one.tokens < one.cap + max(map(len, ids_of(one)))

    before = case.all_held(large)
    if len(before) > 20:
        spike = next(text for text, count in before.items() if allowed[text] == count == 1)
        keys["exclude"] = [*keys.get("exclude", []), id_of(spike)]
        after = case.all_held(project.run(*sources, target_tokens=caps[1], **keys))
        assert spike not in after and (before - after).total() <= 4 and (after - before).total() <= 8


@random_blends
@given(case=cases, cap=st.integers(500, 9000), workers=st.integers(1, 5))
def test_deterministic_traceable_and_reproducible(tmp_path_factory, tokenizers, case, cap, workers):
    project = Project(tmp_path_factory.mktemp("random"), tokenizers)
    sources, keys = case.write(project)
    keys |= {"target_tokens": cap, "outputs": ["megatron", "hf"]}
    project.run(*sources, **keys | {"target_tokens": cap // 3, "seed": 100})
    case.check(blend := project.run(*sources, **keys))
    fresh = project.another("fresh").run(*sources, backend=lambda: InThisProcess(workers), **keys)
    assert (digest(fresh), fresh.content_id) == (digest(blend), blend.content_id)
    exported = [pq.read_table(next(Path(one.output_dir).glob("current/hf/train*"))) for one in (blend, fresh)]
    assert exported[0] == exported[1]
    assert {case.text_of[tuple(ids)] for ids in exported[0]["input_ids"].to_pylist()} <= set(case.all_held(blend))

    copy(str(project.out), str(project.root / "copy"))
    assert not verify(str(project.root / "copy")).problems
    version = Version.open(str(project.root / "copy"))
    for source in blend.sources:
        documents = ids_of(source)
        for number in {0, len(documents) // 2, len(documents) - 1}:
            [traced] = trace_document(version, source.name, "train", number).samples[0].documents
            text, file = case.text_of[tuple(documents[number])], project.root / source.name / traced.file
            assert traced.id == id_of(text)
            if file.suffix == ".csv":  # its rows are counted in lines
                assert file.read_text().split("\n")[traced.row - 1].lstrip('"')[:8] == text[:8]
            else:
                assert case.rows[str(file)][traced.row - 1]["text"] == text

    project.write("s0/grown.jsonl", [{"text": text, "score": 4} for text in texts(200, "new")])
    again = locked_steps(project.out, output_dir=project.root / "again", store=project.root / "other-store")
    assert (digest(again), again.content_id) == (digest(blend), blend.content_id)


@random_blends
@given(case=cases, budgets=st.lists(st.integers(50, 400), min_size=2, max_size=3))
def test_stages_and_after_repeat_nothing(tmp_path_factory, tokenizers, case, budgets):
    project = Project(tmp_path_factory.mktemp("random"), tokenizers)
    sources, keys = case.write(project)
    stages = [
        {"name": f"n{at}", "target_tokens": tokens, "weights": {"s0": at + 1}} for at, tokens in enumerate(budgets)
    ]
    shorter, staged = (project.run(*sources, stages=listed, **keys) for listed in (stages[:-1], stages))
    assert [digest(stage) for stage in shorter.stages] == [digest(stage) for stage in staged.stages[:-1]]
    later = project.run(*sources, **keys | {"after": "out", "output_dir": "later", "target_tokens": 300})
    used = set(case.all_held(staged.stages[0], "valid"))
    for blend in (*staged.stages, later):
        case.check(blend)
        assert case.all_held(blend, "valid") == case.all_held(staged.stages[0], "valid")
        assert all(source.tokens >= source.cap for source in blend.sources)
        assert used.isdisjoint(case.all_held(blend))
        used.update(case.all_held(blend))
    assert not verify(str(project.out)).problems
