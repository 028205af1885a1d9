"""`plan`, weights by size, and epochs."""

import gzip
import json
import random
import shutil

import pytest

import tokenblend
from support import SMOL, jsonl, texts
from tokenblend.cli.main import main
from tokenblend.fs.folder import Folder
from tokenblend.run.progress import SourceProgress
from tokenblend.spec.outputs import Outputs

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("save", [jsonl, lambda rows: gzip.compress(jsonl(rows))])
def test_a_plan_foretells_the_run_and_publishes_nothing(project, save):
    for number in range(6):
        project.write(f"big/{number}.jsonl", save(texts(400 if save is jsonl else 25, f"big{number}")))
    blend = project.blend("big", project.write("small.jsonl", save(texts(40))), target_tokens=10_000)
    big, small = tokenblend.plan(blend).sources
    assert not project.out.exists() and not (project.store / "chunks").exists()
    full = project.run("big", "small.jsonl", max_epochs=100).sources
    assert (big.cap, big.weight, big.cached, big.files) == (5000, 0.5, False, 6)
    assert big.available_tokens == pytest.approx(full[0].tokens, rel=0.1)
    assert (small.available_tokens, small.epochs) == (full[1].tokens, 5000 / full[1].tokens)
    assert small.bytes_to_read == small.input_bytes and 0 < big.bytes_to_read <= big.input_bytes


def test_a_plan_says_why_a_source_is_not_cached(project):
    def plan(**keys):
        [source] = tokenblend.plan(project.blend("data", **{"target_tokens": 3000, **keys})).sources
        return source.cached, source.bytes_to_read > 0, source.reason

    project.write("data/a.jsonl", texts(3000))
    assert plan() == (False, True, "the store has no chunks for this tokenizer and these options")
    project.run("data", target_tokens=3000)
    assert plan() == (True, False, None)
    assert plan(target_tokens=1000) == (False, False, "its chunks are cached; selecting and merging are left")
    assert plan(target_tokens=90_000) == (False, True, "a higher cap reaches chunks not read before")
    assert plan(tokenizer=SMOL) == (False, True, "the tokenizer changed")
    assert plan(append_eod=False) == (False, True, "an option or the chat template changed")
    project.write("data/a.jsonl", texts(3001))
    assert plan()[2].startswith("1 of 1 files changed")


def test_the_plan_command_reports_a_source_that_cannot_be_read(project):
    done = project.cli("plan", project.blend("missing.jsonl", project.write("a.jsonl", texts(9))), "--json")
    missing, fine = json.loads(done.stdout)["sources"]
    assert done.returncode == 1 and "no data file" in missing["error"] and fine["available_tokens"] > 0
    assert "failed" in project.cli("plan", "blend.yaml").stdout


def test_weights_by_size(project):
    sources = [{"path": project.write(f"{count}.jsonl", texts(count)), "weight": None} for count in (1600, 100)]
    full = project.run(*sources)
    assert [(source.weight, source.epochs) for source in full.sources] == [
        (source.tokens / full.tokens, 1) for source in full.sources
    ]
    caps = [source.cap for source in project.run(*sources, target_tokens=10_000, temperature=2).sources]
    assert caps == pytest.approx([8000, 2000], rel=0.05)
    assert [
        source.cap for source in project.another("fresh").run(*sources, target_tokens=10_000, temperature=2).sources
    ] == caps


def test_a_short_source_keeps_its_weight_up_to_max_epochs(project):
    data = project.write("a.jsonl", texts(100))
    tokens = project.run(data).tokens
    result = project.run(data, target_tokens=3 * tokens, max_epochs=3)
    assert result.sources[0].epochs == 3 and "so it repeats: 3.00 epochs" in result.warnings[0]
    assert "over `max_epochs` of 2.5" in project.error(data, target_tokens=3 * tokens, max_epochs=2.5)
    assert "over `max_epochs` of 2.5" in tokenblend.plan(project.root / "blend.yaml").sources[0].error
    assert project.manifest()["version"] == result.version


@pytest.mark.parametrize("rows", [30, 1000], ids=["counted", "sampled"])
@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"content_field": "body"}, {}, "Set `content_field`"),
        ({"content_field": "half"}, {}, "`half` holds int, not text"),
        ({"content_field": "blank"}, {}, "no tokens to train on"),
        ({"where": "number < 0"}, {}, "Check `where`"),
        ({}, {"validation": {"tokens": 10**6}}, "over half of the source"),
        ({}, {"target_tokens": 10**6, "max_epochs": 2}, "over `max_epochs` of 2"),
    ],
)
def test_a_plan_fails_where_the_run_does(project, capsys, rows, entry, keys, message):
    records = [
        {"text": text, "blank": "", "number": number, "half": 7 if number % 2 else text}
        for number, text in enumerate(texts(rows))
    ]
    source = {"path": project.write("a.jsonl", records), **entry}
    assert main(["plan", project.blend(source, **keys)]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and "A run would fail." in printed.out
    assert message in project.error(source, **keys)


def test_a_bad_record_that_may_be_chance_is_only_a_warning(project):
    data = project.write("a.jsonl", b"{\n" + jsonl(texts(500)))
    plan = tokenblend.plan(project.blend(data))
    assert not plan.sources[0].error and "the run may fail. 1 bad record in a sample of 501" in plan.warnings[0]


def test_max_samples_of_uneven_documents_is_counted_or_called_uncertain(project):
    rng = random.Random(0)
    rows = [f"{number} " + "word " * min(int(rng.paretovariate(0.8)), 500) for number in range(4000)]

    def plan(source):
        return tokenblend.plan(project.blend(source, target_tokens=10_000))

    small, large = (
        {"path": project.write(f"{count}.jsonl", rows[:count]), "max_samples": 20, "max_epochs": 1000}
        for count in (100, len(rows))
    )
    assert plan(small).sources[0].epochs == project.source(small, target_tokens=10_000).epochs
    assert "more or fewer tokens than estimated" in "".join(plan(large).warnings)
    assert project.source(large, target_tokens=10_000).epochs == plan(large).sources[0].epochs


def test_a_plan_prints_the_epochs_that_the_run_has(project, capsys):
    data = project.write("a.jsonl", texts(50))
    budget = project.run(data).tokens // 2
    assert main(["plan", project.blend(data, target_tokens=budget)]) == 0
    header, row = (line.split() for line in capsys.readouterr().out.splitlines()[:2])
    assert (row[header.index("used")], row[header.index("epochs")]) == ("50.0%", "1.00")


def test_a_plan_does_not_promise_chunks_that_a_run_cannot_use(project):
    def plan(source, **keys):
        [found] = tokenblend.plan(project.blend(source, target_tokens=1000, **keys)).sources
        return found.bytes_to_read > 0, found.reason.partition(";")[0]

    data = project.write("a.jsonl", texts(300))
    project.run(data)
    benchmark = {"path": project.write("test.jsonl", texts(3, "test", 90))}
    assert plan({"path": data, "where": "text != ''"}) == (True, "`where` has to look at the text")
    assert plan(data, decontaminate=[benchmark]) == (True, "`decontaminate` has to look at the text")
    assert plan(project.write("b.jsonl", texts(300))) == (True, "the store has no record of these paths")
    assert plan(data, store="other") == (True, f"the last version was made in another store, {project.store}")
    shutil.rmtree(project.store / "chunks")
    assert plan(data) == (True, "its chunks were removed from the store")


def test_progress_counts_only_what_is_tokenized(project, monkeypatch):
    data, seen, advance = project.write("a.jsonl", texts(300)), [], SourceProgress.advance

    def watched(progress, *arguments):
        advance(progress, *arguments)
        seen.append((progress.stage, progress.tokens))

    monkeypatch.setattr(SourceProgress, "advance", watched)
    assert (project.run(data).tokens, "tokenizing") == seen[-1][::-1]
    seen.clear()
    project.run(data, target_tokens=200)
    assert set(seen) == {("reading", 0)}


def test_a_plan_checks_the_exports(project):
    outputs = [name for name in Outputs.model_fields if name != "megatron_logits"]  # that needs a teacher
    plan = tokenblend.plan(
        project.blend(project.write("a.jsonl", texts(9)), outputs=outputs, trainer={"seq_length": 8})
    )
    assert plan.error is None and not project.out.exists() and not (project.store / "exports").exists()
    packs = {"packed_parquet": {"seq_length": 8, "pad_seq_to_mult": 16}}
    assert "more than a pack of 8" in tokenblend.plan(project.blend("a.jsonl", outputs=packs)).error


def test_sources_that_share_their_chunks_list_them_once(project, monkeypatch):
    listed, files = [], Folder.files
    monkeypatch.setattr(Folder, "files", lambda folder: listed.append(folder.url) or files(folder))
    tokenblend.plan(project.blend(*(project.write(f"{name}.jsonl", texts(5, name)) for name in "abc")))
    assert len([url for url in listed if url.startswith(f"{project.store}/chunks")]) == 1
