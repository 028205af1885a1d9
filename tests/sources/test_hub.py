"""Hub datasets and dataset folders, through the real `datasets` and `huggingface_hub` clients."""

import functools
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import pytest

from support import digest, jsonl, loopback, loopback_hub, run_steps, texts, texts_of
from support.loopback import ALWAYS, CUT, parquet, readme

hub, only_loopback = loopback_hub.hub, loopback.only_loopback

REPO = "org/corpus"
DATA = r"GET .*/resolve/.*\.(jsonl|parquet|gz|zip)$"
EN_0, EN_1, EN_TEST, FR, FR_TEST = (texts(20, tag) for tag in ("en0", "en1", "entest", "fr", "frtest"))
FILES = {
    ".gitattributes": b"*.parquet filter=lfs\n",
    "README.md": readme(
        {
            "en": {"train": "en/train-*", "test": "en/test-*"},
            "fr": {"train": "fr/é t/train*", "test": "fr/test*"},
        }
    ),
    "en/train-0.parquet": parquet(EN_0),
    "en/train-1.parquet": parquet(EN_1),
    "en/test-0.parquet": parquet(EN_TEST),
    "fr/é t/train #1.jsonl.gz": gzip.compress(jsonl(FR)),
    "fr/test.jsonl": jsonl(FR_TEST),
}
EN = {"hf_dataset": REPO, "config": "en", "split": "train"}
ONE_FILE = {"hf_dataset": REPO, "files": "fr/test.jsonl"}


@pytest.fixture
def corpus(hub):
    return hub.commit(REPO, FILES)


def zipped(files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"config": "en", "split": "train"}, EN_0 + EN_1),
        ({"config": "fr", "split": "train"}, FR),
        ({"split": "test"}, EN_TEST + FR_TEST),
        ({"config": "en"}, EN_0 + EN_1),
        ({}, EN_0 + EN_1 + FR),
        ({"files": ["fr/test.jsonl", "./en/train-1.parquet"]}, FR_TEST + EN_1),
        ({"files": ["en/train-*.parquet", "en/train-0.parquet"]}, EN_0 + EN_1),
        ({"files": "{fr,en}/test*"}, FR_TEST + EN_TEST),
        ({"files": "**/*.gz"}, FR),
        ({"files": "fr/"}, FR),
        ({"files": "**"}, EN_0 + EN_1 + FR),
    ],
)
def test_configs_splits_and_files_choose_the_documents(project, corpus, keys, expected):
    result = project.run({"hf_dataset": REPO, **keys})
    assert texts_of(result.sources[0]) == expected
    assert any("Left out the test split" in note for note in result.warnings) == (not keys.keys() - {"config"})
    assert corpus in json.dumps(project.manifest()["sources"])


def test_modelopt_trains_on_every_split(project, corpus):
    result = project.run({"hf_dataset": REPO, "config": "en"}, compat="modelopt", flatten_newlines=False)
    assert texts_of(result.sources[0]) == EN_0 + EN_1 + EN_TEST
    assert any("also takes the test split" in note for note in result.warnings)


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [(["train_sft", "train_gen"], ["test_sft"]), (["train", "devops", "testimonials"], ["validation_matched", "dev"])],
)
def test_splits_are_told_from_topics(project, hub, training, evaluation):
    splits = {name: f"{number}.jsonl" for number, name in enumerate(training + evaluation)}
    hub.commit(REPO, {"README.md": readme({"default": splits})} | {splits[name]: jsonl([name]) for name in splits})
    assert texts_of(project.source({"hf_dataset": REPO})) == training


def test_a_dataset_with_only_a_test_split_is_trained_on_if_that_is_named(project, hub):
    hub.commit(REPO, {"test.jsonl": jsonl(FR_TEST)})
    assert "add:\n  split: test" in project.error({"hf_dataset": REPO})
    assert texts_of(project.source({"hf_dataset": REPO, "split": "test"})) == FR_TEST
    data = project.write("a.jsonl", [*EN_0, max(FR_TEST, key=len)])
    assert texts_of(project.source(data, decontaminate=[{"hf_dataset": REPO}])) == EN_0


def test_without_a_card_the_file_names_give_the_splits(project, hub):
    hub.commit(REPO, {"train.csv": b'Text\n"to be,\nor not"\n', "test.csv": b"Text\nthe rest\n"})
    source = project.source({"hf_dataset": REPO, "content_field": "Text", "validation": {"split": "test"}})
    assert (texts_of(source), texts_of(source, "valid")) == (["to be,\nor not"], ["the rest"])


def test_a_megatron_prefix_in_a_repository(project, hub):
    [prefix] = project.source(project.write("a.jsonl", FR)).train
    files = {f"tokens/fr{suffix}": Path(prefix + suffix).read_bytes() for suffix in (".bin", ".idx")}
    hub.commit(REPO, {**files, "tokens/stats.json": b"{}"})
    keys = {"files": "tokens", "format": "megatron", "tokenized_with": project.tokenizers.folder()}
    assert texts_of(project.source({"hf_dataset": REPO, **keys})) == FR


def test_a_listing_of_several_pages_is_read_to_its_end(project, hub):
    documents = texts(hub.PAGE + 3)
    hub.commit(REPO, {f"data/{n:03}.jsonl": jsonl([text]) for n, text in enumerate(documents)})
    assert texts_of(project.source({"hf_dataset": REPO, "files": "data/*.jsonl"})) == documents


def test_a_revision_is_a_branch_or_a_commit(project, hub, corpus):
    hub.commit(REPO, {"en/train-1.parquet": parquet(["on a branch"])}, branch="refs/pr/1")
    hub.commit(REPO, {"en/train-1.parquet": parquet(["newest"])})
    for revision, rest in [(None, ["newest"]), ("refs/pr/1", ["on a branch"]), (corpus, EN_1)]:
        assert texts_of(project.source({**EN, "revision": revision})) == EN_0 + rest
    hub.calls.clear()
    assert project.source({**EN, "revision": corpus}).status == "cached"
    assert not hub.calls


def test_max_samples_takes_nested_samples_from_every_file(project, corpus):
    few, more = (set(texts_of(project.source({**EN, "max_samples": count}))) for count in (10, 25))
    assert (len(few), len(more)) == (10, 25)
    assert few < more < {*EN_0, *EN_1} and few & {*EN_0} and few & {*EN_1}


@pytest.mark.parametrize(
    ("keys", "train", "valid"),
    [
        ({"config": "en", "split": "train", "validation": {"split": "test"}}, EN_0 + EN_1, EN_TEST),
        ({"validation": {"split": "test"}}, EN_0 + EN_1 + FR, EN_TEST + FR_TEST),
        ({"files": "en/*", "validation": {"files": "en/test-*"}}, EN_0 + EN_1, EN_TEST),
        ({"config": "en", "split": "train", "validation": {"files": "en/train-0.parquet"}}, EN_1, EN_0),
    ],
)
def test_validation_comes_from_a_split_or_from_files(project, corpus, keys, train, valid):
    source = project.source({"hf_dataset": REPO, **keys})
    assert (texts_of(source), texts_of(source, "valid")) == (train, valid)


def test_validation_may_be_local_files(project, corpus):
    source = project.source({**EN, "validation": {"path": project.write("valid.jsonl", EN_0)}})
    assert (texts_of(source), texts_of(source, "valid")) == (EN_1, EN_0)


def test_a_folder_of_the_same_name_does_not_hide_the_hub(project, corpus, monkeypatch):
    project.write(f"elsewhere/{REPO}/train.jsonl", ["local"])
    monkeypatch.chdir(project.root / "elsewhere")
    assert texts_of(project.source(EN)) == EN_0 + EN_1


def test_an_hf_url_is_a_path_like_any_other(project, corpus):
    assert texts_of(project.source(f"hf://datasets/{REPO}/en/train-*.parquet")) == EN_0 + EN_1


STREAMED = {
    "zip": {"train.zip": zipped({"a.jsonl": jsonl(["one", "two"]), "b.jsonl": jsonl(["three"])})},
    "lines": {"train.txt": b"one\ntwo\nthree\n"},
    "json field": {
        "README.md": readme({"default": {"train": "all.json"}}, field="rows"),
        "all.json": json.dumps({"version": 1, "rows": [{"text": t} for t in ("one", "two", "three")]}).encode(),
    },
    "csv separator": {
        "README.md": readme({"default": {"train": "all.csv"}}, sep="~"),
        "all.csv": b"id~text\n1~one\n2~two\n3~three\n",
    },
}


@pytest.mark.parametrize("layout", STREAMED)
@pytest.mark.parametrize("local", [False, True])
def test_layouts_that_only_datasets_reads_are_streamed(project, hub, layout, local):
    hub.commit(REPO, STREAMED[layout])
    for name, content in STREAMED[layout].items():
        project.write(f"folder/{name}", content)
    entry = {"hf_dataset": "./folder" if local else REPO, "split": "train"}
    assert texts_of(project.source(entry)) == ["one", "two", "three"]
    hub.calls.clear()
    assert project.source(entry).status == "cached"
    assert not hub.matching("/resolve/")


def test_a_streamed_split_is_capped_and_names_its_faults(project, hub, small_chunks):
    documents = texts(900)
    hub.commit(REPO, {"train.zip": zipped({"a.jsonl": jsonl(documents)})})
    source = project.source({"hf_dataset": REPO}, target_tokens=1000, sampling="quick")
    assert 1000 <= source.tokens < 1200 and source.records < 900 and {*texts_of(source)} < {*documents}
    assert "text" in project.error({"hf_dataset": REPO, "content_field": "body"}).partition("`body`")[2]
    hub.commit(REPO, {"train.zip": zipped({"a.jsonl": b'{"text": "one"}\n{"text": oops}\n'})})
    assert f"`datasets` cannot read {REPO}" in project.error({"hf_dataset": REPO})


def test_a_streamed_split_is_sampled_to_its_end(project, hub, small_chunks):
    hub.commit(REPO, {"train.zip": zipped({"a.jsonl": jsonl(texts(450, "first") + texts(450, "second"))})})
    sample = texts_of(project.source({"hf_dataset": REPO}, target_tokens=10_000))
    assert 0.3 < sum(text.startswith("second") for text in sample) / len(sample) < 0.7


def test_a_local_folder_follows_its_card(project, only_loopback):
    for name, content in FILES.items():
        project.write(f"corpus/{name}", content)
    source = project.source({"hf_dataset": "./corpus", "config": "en", "validation": {"split": "test"}})
    assert (texts_of(source), texts_of(source, "valid")) == (EN_0 + EN_1, EN_TEST)
    assert texts_of(project.source({"hf_dataset": "corpus"})) == EN_0 + EN_1 + FR
    assert texts_of(project.source({"hf_dataset": "corpus", "files": "en/train-*"})) == EN_0 + EN_1
    project.write("corpus/en/train-2.parquet", parquet(["added"]))
    assert texts_of(project.source({**EN, "hf_dataset": "corpus"})) == [*EN_0, *EN_1, "added"]


def test_a_plain_folder_loses_no_file_to_guessed_splits(project):
    for name in ("a", "b", "my_test_1"):
        project.write(f"plain/{name}.jsonl", [name])
    assert texts_of(project.source({"hf_dataset": "./plain"})) == ["a", "b", "my_test_1"]


def test_save_to_disk_folders(project, only_loopback):
    from datasets import Dataset, DatasetDict

    train, test = Dataset.from_dict({"text": EN_0}), Dataset.from_dict({"text": EN_TEST})
    DatasetDict(train=train, test=test).save_to_disk(project.root / "both", num_shards={"train": 3, "test": 1})
    train.select(range(19, -1, -1)).save_to_disk(project.root / "one")
    project.write("one/cache-1234.arrow", (project.root / "both/test/data-00000-of-00001.arrow").read_bytes())
    source = project.source({"hf_dataset": "./both", "validation": {"split": "test"}})
    assert (texts_of(source), texts_of(source, "valid")) == (EN_0, EN_TEST)
    assert texts_of(project.source({"hf_dataset": "./both"})) == EN_0
    assert texts_of(project.source({"hf_dataset": "./one"})) == EN_0[::-1]
    assert "has no split `dev`" in project.error({"hf_dataset": "./both", "split": "dev"})
    assert "has no config `en`" in project.error({"hf_dataset": "./both", "config": "en"})
    (project.root / "both/train/data-00001-of-00003.arrow").unlink()
    assert "data-00001-of-00003.arrow is missing" in project.error({"hf_dataset": "./both"})
    project.write("one/state.json", b"{")
    assert "state.json is missing or damaged" in project.error({"hf_dataset": "./one"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hf_dataset": "org/typo"}, "org/typo was not found on the Hub. Check `hf_dataset`; if it is private, set"),
        ({"hf_dataset": "not/an/id"}, "not/an/id was not found on the Hub"),
        ({"revision": "v9"}, "has no such revision. Check `revision`"),
        ({"config": "eng"}, "has no config `eng`. Did you mean `en`"),
        ({"split": "trian"}, "has no split `trian`. Did you mean `train`"),
        ({"files": "de/*.parquet"}, "has no file that matches `de/*.parquet`"),
        ({"files": "en/nothing.parquet"}, "has no file that matches `en/nothing.parquet`"),
        ({"content_field": "body"}, "has no field `body`"),
    ],
)
def test_a_mistake_is_named(project, corpus, keys, message):
    assert message in project.error({"hf_dataset": REPO, **keys})


@pytest.mark.parametrize("files", [{"corpus.py": b"", "a.jsonl": jsonl(FR)}, {"shard.bin": b"1234"}])
def test_a_repository_that_datasets_cannot_load_asks_for_files(project, hub, files):
    hub.commit(REPO, files)
    assert "Name its data files with `files`" in project.error({"hf_dataset": REPO})


@pytest.mark.parametrize("entry", [EN, ONE_FILE])
@pytest.mark.parametrize(("closed", "message"), [("gated", "is gated. Accept its terms"), ("private", "is private")])
def test_a_closed_dataset_needs_the_token(project, hub, corpus, monkeypatch, entry, closed, message):
    getattr(hub, closed).add(REPO)
    error = project.error(entry)
    assert message in error and "HF_TOKEN" in error
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    assert project.source(entry).documents
    assert not any(hub.TOKEN.encode() in file.read_bytes() for file in project.root.rglob("*") if file.is_file())


@pytest.mark.parametrize("kind", [429, 503, CUT])
def test_a_passing_fault_of_the_cdn_changes_nothing(project, hub, corpus, kind):
    fault = hub.cdn.fail("GET", kind, times=2)
    assert texts_of(project.source({"hf_dataset": REPO, "files": "en/train-*"})) == EN_0 + EN_1
    assert fault.times == 0


@pytest.mark.parametrize("kind", [429, 503, CUT])
@pytest.mark.parametrize("where", [rf"GET /api/datasets/{REPO}(\?|$)", "/revision/", "/tree/.*/en", DATA])
def test_a_passing_fault_changes_nothing(project, hub, corpus, where, kind):
    fault = hub.fail(where, kind, times=1 if "/tree/" in where else 2)
    assert texts_of(project.source(EN)) == EN_0 + EN_1
    assert fault.times == 0


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been slept."""
    asked = []
    monkeypatch.setattr("time.sleep", asked.append)
    return asked


@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"RateLimit": '"resolvers";r=0;t=7'}])
def test_a_rate_limit_is_waited_out(project, hub, corpus, waits, headers):
    hub.fail(DATA, 429, headers=headers)
    assert texts_of(project.source(ONE_FILE)) == FR_TEST
    assert 7 in waits


@pytest.mark.parametrize("where", ["/api/", "README.md", "/tree/", DATA])
@pytest.mark.parametrize(("status", "message"), [(429, "is limiting our requests"), (502, "cannot be reached")])
def test_a_lasting_fault_is_named_as_the_hubs(project, hub, corpus, waits, where, status, message):
    hub.fail(where, status, ALWAYS)
    assert f"The Hub {message}" in project.error(EN)


@pytest.mark.parametrize("card", [{}, {"README.md": readme({"default": {"train": "data/*/*"}})}])
def test_no_failed_request_makes_a_file_go_missing(project, hub, waits, card):
    files = {**card, "data/a/train.jsonl": jsonl(["a"]), "data/b/train.jsonl": jsonl(["b"])}
    hub.commit(REPO, {**files, "other.jsonl": jsonl(["not in the split"])})
    assert texts_of(project.source({"hf_dataset": REPO})) == ["a", "b"]
    lines = {re.sub("[0-9a-f]{40}", "COMMIT", call.line) for call in hub.matching(REPO)}
    for number, line in enumerate(sorted(lines)):
        hub.commit(REPO, {name: content + b"\n" * (number + 1) for name, content in files.items()})  # past caches
        fault = hub.fail(re.escape(line).replace("COMMIT", r"\w+") + "$", 503, ALWAYS)
        [source] = project.another(str(number)).attempt({"hf_dataset": REPO}).sources
        assert fault.times < ALWAYS, line
        assert "The Hub cannot be reached" in source.error if source.error else texts_of(source) == ["a", "b"], line
        fault.times = 0


def test_a_fault_never_falls_back_on_the_users_datasets_cache(project, hub, corpus, waits):
    import datasets

    hub.commit(REPO, {"en/train-1.parquet": parquet(["newest"])})
    datasets.load_dataset(REPO, "en", revision=corpus)
    hub.fail("README.md", 503, ALWAYS)
    assert "The Hub cannot be reached" in project.error(EN)


def test_a_new_commit_costs_only_its_new_files(project, hub, corpus):
    first = project.run(EN)
    hub.commit(REPO, {"notes.md": b"unrelated"})
    hub.calls.clear()
    same = project.run(EN)
    assert same.sources[0].train == first.sources[0].train and not hub.matching(DATA)
    hub.commit(REPO, {"en/train-2.parquet": parquet(["added"])})
    source = project.source(EN)
    assert (texts_of(source), source.chunks_tokenized, source.chunks_reused) == ([*EN_0, *EN_1, "added"], 1, 2)
    assert {call.line.rpartition("/")[2] for call in hub.matching(DATA)} == {"train-2.parquet"}


@functools.cache
def large_file(extension):
    documents = texts(1500, words=600)
    rows = [f"{n} {text}" for n in range(6) for text in documents]
    return jsonl(rows) if extension == "jsonl" else parquet(rows, row_group_size=200, compression="none")


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_a_small_budget_transfers_a_small_part_and_a_rerun_nothing(project, hub, extension):
    content, copies = large_file(extension), 100
    all_tokens = copies * project.source(project.write(f"one.{extension}", content)).tokens
    hub.commit(REPO, {f"data/train-{n:03}.{extension}": content for n in range(copies)})
    run = functools.partial(project.source, {"hf_dataset": REPO})
    source = run(target_tokens=all_tokens // 100)
    share, resolved = hub.cdn.sent_bytes() / (copies * len(content)), [call.line for call in hub.matching(DATA)]
    print(f"{extension}: {share:.2%} of {copies * len(content):,} bytes")
    print(f"{len(resolved)} resolves, {len(hub.cdn.calls)} data requests")
    assert source.tokens >= all_tokens // 100 and 0.01 <= share < 0.06 and len(resolved) == len(set(resolved))
    hub.calls.clear()
    hub.cdn.calls.clear()
    assert run(target_tokens=all_tokens // 100).status == "cached"
    assert run(target_tokens=all_tokens // 200).chunks_tokenized == 0
    assert not hub.matching("/resolve/") and not hub.cdn.calls


@pytest.mark.slow
def test_the_command_retries_a_task_and_a_finished_blend_reruns_offline(project, hub, corpus, prefect_server):
    hub.add_tokenizer("org/tokenizer", project.tokenizers.folder())
    hub.commit("org/zipped", STREAMED["zip"])
    blend = project.blend(
        {**EN, "validation": {"split": "test"}}, ONE_FILE, {"hf_dataset": "org/zipped", "max_epochs": 1000}
    )

    def run(**env):
        flags = ("--json", "--workers", 1, "--tokenizer", "org/tokenizer")
        done = project.cli("run", blend, *flags, env={"PREFECT_API_URL": prefect_server, **env})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    fault = hub.fail(r"GET .*/fr/test\.jsonl", 503, times=4)  # every try that one task makes
    first = run()
    assert fault.times == 0 and [source["documents"] for source in first["sources"]] == [40, 20, 3]
    hub.calls.clear()
    offline = run(HF_HUB_OFFLINE="1")
    assert not hub.calls and (digest(offline), offline["version"]) == (digest(first), first["version"])
    hub.close()
    down = run_steps(blend, tokenizer="org/tokenizer")
    assert [source.status for source in down.sources] == ["cached"] * 3 and down.version == first["version"]
    assert any(f"as it was at commit {corpus}" in warning for warning in down.warnings)


def test_offline_without_an_earlier_run_says_so(project, hub, corpus, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Unset HF_HUB_OFFLINE" in project.error(EN)


def test_a_benchmark_is_read_from_the_hub(project, corpus):
    data = project.write("a.jsonl", [*texts(30), f"See: {EN_TEST[3].upper()}"])
    source = project.source(data, decontaminate=[EN | {"split": "test"}])
    [hit] = map(json.loads, (project.out / "contamination.jsonl").read_text().splitlines()[-1:])
    assert (hit["row"], source.documents + source.dropped["contaminated"]) == (31, 31)
    assert hit["item"].endswith("test-0.parquet, row 4")
