"""What a path stands for, and that the run names whatever it passes over."""

import glob
import itertools
import os
import re

import pytest

from support import jsonl, loopback, loopback_hub, texts, texts_of
from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.sources.listing.globs import Glob, find_files
from tokenblend.sources.listing.source import list_source
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.tools.init.draft import init

s3, hub, only_loopback, put = loopback.s3, loopback_hub.hub, loopback.only_loopback, loopback.put
ROW = jsonl(["a"])


@pytest.fixture
def storage(put, project):
    """Stores files, and gives a function from a pattern to the names and warnings of its listing."""

    def store(files):
        keys_for = put(files)

        def listed(pattern):
            listing, _ = list_source(Entry(**keys_for(pattern)), Store(Folder(str(project.store))), [])
            return [file.url.rpartition("/in/")[2] for file in listing.files], " ".join(listing.warnings)

        return listed

    return store


def test_a_folder_that_a_pattern_matches_is_read(storage):
    spark = ["b.jsonl/part-0.json", "b.jsonl/part-1.json"]
    listed = storage(["a.jsonl", *spark, "b.jsonl/_SUCCESS", "b.jsonl/.part-0.json.crc", "c/deep/d.jsonl"])
    assert listed("in/*") == listed("in") == (["a.jsonl", *spark, "c/deep/d.jsonl"], "")
    assert listed("in/*.jsonl") == (["a.jsonl", *spark], "")
    assert listed("in/b*") == (spark, "")
    assert listed("in/**/*.jsonl") == listed("in/**.jsonl") == listed("in/*")


def test_what_a_pattern_singles_out_is_data_and_the_rest_is_named(storage):
    pages = ["README.md", "a.md", "changelog.md", "notice.md"]
    listed = storage([*pages, ".draft.md", "._a.md", ".old/b.md"])
    names, warnings = listed("in/*.md")
    assert (names, warnings.replace("in/", "")) == (pages, "Skipped 1 file that did not look like data: .draft.md.")
    names, warnings = listed("in")
    assert all(name in names or name in warnings for name in [*pages, ".draft.md", ".old/"])
    assert listed("in/.o*/*.md") == ([".old/b.md"], "")


def test_a_pattern_agrees_with_pythons_glob(tmp_path):
    for parts in itertools.product(["a", "ab", "b.x"], repeat=3):
        os.makedirs(tmp_path.joinpath(*parts[:2]), exist_ok=True)
        for path in (tmp_path.joinpath(*parts), tmp_path / parts[0] / "f.x", tmp_path / "a.x"):
            path.touch()
    for parts in itertools.product(["*", "**", "a*", "?.x", "[!a]*", "a"], repeat=3):
        pattern = f"{tmp_path}/{'/'.join(parts)}"
        matched = glob.glob(pattern, recursive=True)
        below = [one for path in matched for one in glob.glob(f"{path}/**", recursive=True)]
        assert {file.url for file in find_files(pattern, {})} == set(filter(os.path.isfile, matched + below)), parts


def test_no_pattern_runs_away():
    assert not Glob("*a" * 40 + "*b").covers("a" * 250)
    assert not Glob("**/a/" * 40 + "b").covers("a/" * 200 + "c")
    assert Glob("*" * 14 + ".jsonl").covers("a/b.jsonl")
    with pytest.raises(DataError, match="stands inside a name"):
        Glob("a**.jsonl")


@pytest.mark.parametrize("name", ["b", "CC-2024.10", "b.jsonl", "a/v1.2"])
@pytest.mark.parametrize("target", ["unmounted", "itself"])
def test_a_broken_link_that_may_hide_data_fails(project, name, target):
    project.write("in/a/a.jsonl", ROW)
    (project.root / "in" / name).symlink_to(os.path.basename(name) if target == "itself" else target)
    assert f"in/{name} is a broken link" in project.error("in/**/*.jsonl")
    assert texts_of(project.source("in/[a]/*.jsonl")) == ["a"]


def test_a_broken_link_that_is_no_data_is_named_and_a_circle_is_read_once(project):
    project.write("in/a/a.jsonl", ROW)
    (project.root / "in/notes.txt").symlink_to("gone")
    (project.root / "in/a/up").symlink_to("..")
    result = project.run("in/**/*.jsonl")
    assert texts_of(result.sources[0]) == ["a"] and "notes.txt" in result.warnings[0]


def test_links_that_multiply_are_refused(tmp_path):
    for level, side in itertools.product(range(40), "ab"):
        (tmp_path / str(level)).mkdir(exist_ok=True)
        (tmp_path / str(level) / side).symlink_to(f"../{level + 1}")
    with pytest.raises(DataError, match="in over 1,000 ways"):
        find_files(f"{tmp_path}/0", {})


def test_a_glob_of_prefixes_reads_the_folders_that_it_matches(project):
    made = project.another("first").source(project.write("a.jsonl", ROW)).train[0]
    for prefix, suffix in itertools.product(["in/a", "in/more/b"], [".bin", ".idx"]):
        with open(made + suffix, "rb") as file:
            project.write(prefix + suffix, file.read())
    keys = {"path": "in/*", "format": "megatron", "tokenized_with": project.tokenizers.folder()}
    assert texts_of(project.source(keys)) == ["a", "a"]


@pytest.mark.parametrize(
    ("link", "target", "keys"),
    [
        ("in/results", "../out", {}),
        ("in/latest", "../out/current", {}),
        ("in/cache", "../tokenblend-store", {}),
        ("in/list.json", "../out/manifest.json", {}),
        ("alias", "in", {"output_dir": "alias/out", "store": "alias/store"}),
        ("alias", "in", {"output_dir": "alias"}),
    ],
)
def test_own_output_is_not_read_back_through_a_link(project, link, target, keys):
    project.write("in/a.jsonl", ROW)
    if link == "alias":
        (project.root / link).symlink_to(target)
    project.run("in/**/*.json*", **keys)
    if link != "alias":
        (project.root / link).symlink_to(target)
    result = project.run("in/**/*.json*", **keys)
    assert texts_of(result.sources[0]) == ["a"] and "Skipped" not in str(result.warnings)


def test_the_users_data_in_the_output_folder_is_named_or_refused(project):
    for name in ("in/a.jsonl", "out/mine.jsonl"):
        project.write(name, ROW)
    (project.root / "in/more").symlink_to("../out")
    assert "own output folder or store: more/mine.jsonl" in project.run("in").warnings[0]
    assert "is also the output folder" in project.error("in/more")


def test_init_writes_a_short_path_for_texts_beside_a_readme(project):
    for name in ("README", "first", "second", "third"):
        project.write(f"in/{name}.md", name.encode())
    project.write("in/.git/config", b"")
    drafted = init([f"{project.root}/in"], f"{project.root}/new.yaml", project.tokenizers.folder())
    assert drafted.sources[0].keys["path"] == f"{project.root}/in/*"
    assert [os.path.basename(path) for one in drafted.skipped for path in one.paths] == ["README.md"]


@pytest.mark.parametrize("folder", ["in", "in/*", "in/**"])
def test_books_beside_a_catalog_stop_the_run_with_the_lines_to_paste(storage, folder):
    books = sorted(f"{shelf}book {number}.txt" for number in range(50) for shelf in ("", "more/"))
    listed = storage([*books, "catalog.jsonl"])
    with pytest.raises(DataError, match="holds 100 text files") as raised:
        listed(folder)
    for_texts, for_records = re.findall(r'\n  (?:path|files): ".*?(in/[^"]*)"', str(raised.value))
    assert (listed(for_texts), listed(for_records)) == ((books, ""), (["catalog.jsonl"], ""))


def test_texts_beside_a_file_that_describes_them_are_read(storage):
    names, warnings = storage(["a.txt", "b.txt", "metadata.json"])("in")
    assert names == ["a.txt", "b.txt"] and "metadata.json" in warnings


def test_one_long_text_beside_a_catalog_stops_the_run_too(storage):
    listed = storage({"book.txt": b"word " * 12_000, "catalog.jsonl": ROW})
    with pytest.raises(DataError, match=r"holds 1 text file \(.*book.txt\)"):
        listed("in")


def test_what_is_written_about_the_data_does_not_stop_the_run(storage):
    about = ["README.md", "README_zh.md", "README.pt-BR.md", "readme-de.txt", "LICENSE-APACHE.txt", "LICENSE-MIT"]
    notes = {"notes.txt": b"Crawled in May.", "docs/fields.md": b"`text` is the page."}
    listed = storage({"a.jsonl": ROW, **dict.fromkeys(about, b"word " * 12_000), **notes})
    names, warnings = listed("in")
    assert names == ["a.jsonl"] and "Skipped 2 files" in warnings


def test_a_name_that_starts_like_a_licence_is_data(storage):
    names = ["license-plates.txt", "notice_periods.txt", "readme-driven-design.txt"]
    assert storage(names)("in") == (names, "")


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (["data.jsonl"], ["test.jsonl"]),
        (["web.jsonl"], ["gsm8k_test.jsonl", "dev.jsonl", "Validation-0.jsonl"]),
        (["train/a.jsonl", "train/unit_test.jsonl"], ["test/a.jsonl", "split=val/part-0.jsonl"]),
        (["c4-train.00000-of-00001.json"], ["c4-validation.00000-of-00001.json"]),
        (["train-00000-of-00001-0a1b2c3d4e.jsonl"], ["test_hard.jsonl", "dev_matched.jsonl", "testSet.jsonl"]),
        (["corpus.jsonl"], ["corpus_dev.jsonl", "corpus_test_1.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["corpus.txt"], ["test.txt"]),
        (["train_sft.jsonl", "web-dev.jsonl"], ["test_gen-00000-of-00001.jsonl", "validation_fr.jsonl"]),
        (["dev/train.jsonl", "web-dev-notes.jsonl"], ["dev/test.jsonl"]),
        (["driving test tips.txt", "history of the train.txt", "blood_test.txt", "dev/guide.md"], []),
        (["web-dev.jsonl", "unit-test-examples.jsonl", "latest.jsonl", "contest.jsonl", "devops.jsonl"], []),
    ],
)
def test_splits_for_evaluation_are_left_out_and_topics_are_not(storage, training, evaluation):
    listed = storage(training + evaluation)
    for pattern in ("in", "in/**/*"):
        names, warnings = listed(pattern)
        assert sorted(names) == sorted(training)
        assert all(name in warnings for name in evaluation) and bool(warnings) == bool(evaluation)


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (["src/train/a.py", "test/b.py", "dev/c.py", "train.py", "test.py", "train_a.py", "test_b.py"], []),
        (["train/a.py", "train/test/b.py"], ["test/c.py"]),
        (["train.cs"], ["test.cs"]),  # Czech
    ],
)
def test_a_source_tree_keeps_its_tests(project, training, evaluation):
    for name in training + evaluation:
        project.write(f"repo/{name}", name.encode())
    source = project.source(f"repo/**/*.{training[0][-2:]}", format="text")
    assert sorted(texts_of(source)) == sorted(training)


def test_a_split_that_the_path_names_is_read(storage):
    listed = storage(["a/train.jsonl", "a/test.jsonl", "a/val.jsonl", "test/test-0.jsonl", "only/test.jsonl"])
    assert listed("in/a/test.jsonl") == listed("in/a/test*") == (["a/test.jsonl"], "")
    assert listed("in/a/{train,val}.jsonl") == (["a/train.jsonl", "a/val.jsonl"], "")
    assert listed("in/test") == (["test/test-0.jsonl"], "")
    assert listed("in/*/test.jsonl") == (["a/test.jsonl", "only/test.jsonl"], "")
    assert storage(["train/a.jsonl", "train/unit_test.jsonl"])("in/train") == (
        ["train/a.jsonl", "train/unit_test.jsonl"],
        "",
    )
    with pytest.raises(DataError, match=r'name them, as in:\n  (path|files): ".*in/only/test.jsonl"'):
        listed("in/only")


def test_validation_benchmarks_and_modelopt_read_the_splits_that_training_leaves_out(project):
    train, test, valid = (texts(4, name, 60) for name in ("train", "test", "valid"))
    for name, rows in {"in/train": train, "in/test": test, "held/validation": valid, "held/test": train[:1]}.items():
        project.write(f"{name}.jsonl", rows)
    result = project.run({"path": "in", "validation": {"path": "in/test.jsonl"}})
    assert (texts_of(result.sources[0]), texts_of(result.sources[0], "valid"), result.warnings) == (train, test, [])
    assert texts_of(project.source({"path": "in", "validation": {"path": "held"}}), "valid") == train[:1] + valid
    assert texts_of(project.source("in", decontaminate=[{"path": "held"}])) == train[1:]
    assert project.source("in", compat="modelopt").documents == 8


def test_a_file_that_two_links_lead_to_is_read_once(project):
    project.write("in/v2/a.jsonl", ROW)
    (project.root / "in/latest").symlink_to("v2")
    result = project.run("in")
    assert texts_of(result.sources[0]) == ["a"] and "read once. Left out: v2/a.jsonl" in result.warnings[0]
