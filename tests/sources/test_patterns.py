"""What a path stands for, and that the run names whatever it passes over."""

import glob
import gzip
import itertools
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import jsonl, locked_steps, loopback, loopback_hub, run_steps, texts, texts_of
from support.loopback import readme
from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.sources.listing.globs import find_files
from tokenblend.sources.listing.patterns import Glob
from tokenblend.sources.listing.shards import shard_warnings
from tokenblend.sources.listing.source import list_source
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.tools.init.draft import init
from tokenblend.tools.plan import plan
from tokenblend.tools.preview import preview

s3, hub, only_loopback = loopback.s3, loopback_hub.hub, loopback.only_loopback
ROW = jsonl(["a"])


@pytest.fixture(params=["local", "s3", "hub"])
def storage(request, project):
    """Stores files, and gives a function from a pattern to the names and warnings of its listing."""

    def put(files):
        files = files if isinstance(files, dict) else dict.fromkeys(files, ROW)
        if request.param == "hub":
            request.getfixturevalue("hub").commit("org/data", {f"in/{name}": data for name, data in files.items()})
        for name, data in files.items():
            if request.param == "s3":
                request.getfixturevalue("s3").put(f"s3://bucket/in/{name}", data)
            project.write(f"in/{name}", data)
        return listed

    def listed(pattern):
        keys = {
            "local": {"path": f"{project.root}/{pattern}"},
            "s3": {"path": f"s3://bucket/{pattern}"},
            "hub": {"hf_dataset": "org/data", "files": pattern},
        }[request.param]
        listing, _ = list_source(Entry(**keys), Store(Folder(str(project.store))), [])
        return [file.url.rpartition("/in/")[2] for file in listing.files], " ".join(listing.warnings)

    return put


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


def shards(*numbers, folder=""):
    return [f"{folder}t-{number:05}-of-00004.jsonl" for number in numbers]


def test_a_missing_or_empty_shard_is_named_unless_the_pattern_leaves_it_out(storage):
    files = {
        "zero": shards(0, 1, 2, 3),
        "one": shards(1, 2, 3, 4),
        "gap": shards(0, 1, 3),
        "late": shards(1, 2, 4),
        "end": shards(1, 2, 3),
        "hashed": [f"t-0000{number}-of-00003-{number}f.jsonl" for number in (0, 1)],
    }
    files = {f"{folder}/{name}": ROW for folder, names in files.items() for name in names}
    empty = {"empty/t-0-of-3.jsonl": b"", "empty/t-1-of-3.jsonl.gz": gzip.compress(b""), "empty/t-2-of-3.jsonl": ROW}
    listed = storage(files | empty)
    for pattern in (
        "zero",
        "one/*",
        "gap/t-0000[01]-*",
        "gap/t-0000{0,3}-*",
        "end/t-0000[1-9]*",
        f"gap/{shards(1)[0]}",
    ):
        assert listed(f"in/{pattern}")[1] == ""
    for pattern, warning in {
        "gap": "1 shard is missing: gap/t-00002-of-00004. ",
        "gap/t-0000[12]-*": "1 shard is missing: gap/t-00002-of-00004. ",
        "la*/*.jsonl": "1 shard is missing: late/t-00003-of-00004. ",
        "end": "end/t-00000-of-00004 (or 00004, if they count from 1)",
        "hashed": "1 shard is missing: hashed/t-00002-of-00003. ",
        "empty": "2 shards are empty: empty/t-0-of-3.jsonl, empty/t-1-of-3.jsonl.gz. ",
    }.items():
        assert warning in listed(f"in/{pattern}")[1]


@pytest.mark.parametrize("is_local", [False, True])
def test_a_split_that_lacks_a_shard(project, hub, is_local):
    card = readme({"default": {"train": "a/t-*", "test": "b/t-00000-*"}})
    files = dict.fromkeys([*shards(0, 1, 3, folder="a/"), *shards(0, 1, 2, 3, folder="b/")], ROW) | {"README.md": card}
    hub.commit("org/data", files)
    for name, data in files.items():
        project.write(f"data/{name}", data)
    entry = Entry(hf_dataset=f"{project.root}/data" if is_local else "org/data", split="train")
    store = Store(Folder(str(project.store)))
    assert "missing: a/t-00002-of-00004" in list_source(entry, store, [])[0].warnings[0]
    assert list_source(entry.model_copy(update={"split": "test"}), store, [])[0].warnings == []


def test_a_shard_that_is_held_out_is_not_missing(project):
    for number, name in enumerate(shards(0, 1, 2, 3, folder="in/")):
        project.write(name, texts(3, str(number)))
    assert project.run({"path": "in", "validation": {"path": "in/t-00000-*"}}).warnings == []
    assert locked_steps(project.out).warnings == []


def test_every_command_reads_the_same_files_and_says_what_is_missing(project):
    for name in shards(0, 1, 3, folder="in/b.jsonl/"):
        project.write(name, texts(2, name))
    blend, tokenizer = project.blend("in/*.jsonl"), project.tokenizers.folder()
    drafted = init([f"{project.root}/in/*.jsonl"], f"{project.root}/new.yaml", tokenizer)
    result, planned, [shown] = run_steps(blend), plan(blend), preview(blend, 0, (), {})
    assert (result.sources[0].documents, shown.documents, planned.sources[0].files, drafted.sources[0].files) == (
        6,
        6,
        3,
        3,
    )
    for one in (result, planned, shown, drafted, locked_steps(project.out)):
        assert any("missing: b.jsonl/t-00002-of-00004" in warning for warning in one.warnings)


def test_init_writes_a_short_path_for_texts_beside_a_readme(project):
    for name in ("README", "first", "second", "third"):
        project.write(f"in/{name}.md", name.encode())
    project.write("in/.git/config", b"")
    drafted = init([f"{project.root}/in"], f"{project.root}/new.yaml", project.tokenizers.folder())
    assert drafted.sources[0].keys["path"] == f"{project.root}/in/*"
    assert [os.path.basename(path) for one in drafted.skipped for path in one.paths] == ["README.md"]


def test_a_parquet_shard_without_rows_is_empty(project):
    for number, rows in enumerate([["one"], [], ["two"]]):
        pq.write_table(pa.table({"text": pa.array(rows, pa.string())}), project.root / f"t-{number}-of-3.parquet")
    [warning] = [one for one in project.run("t-*.parquet").warnings if "shard" in one]
    assert "1 shard is empty: " in warning and "t-1-of-3.parquet" in warning


def test_a_hub_datasets_local_validation_shards_are_checked_for_gaps(project):
    for number in (0, 2):
        project.write(f"valid/v-{number}-of-3.jsonl", ["text"])
    entry = Entry(hf_dataset="org/data").model_copy(update={"path": [folder := str(project.root / "valid")]})
    assert "1 shard is missing: valid/v-1-of-3" in shard_warnings(find_files(folder, {}), entry)[0]
