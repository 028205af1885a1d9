"""Checks that a pinned tokenizer is loaded once per user, and that no damaged copy of it is ever used."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support import ROOT, loopback, loopback_hub
from tokenblend.documents.tokenizer import describe, pinning
from tokenblend.documents.tokenizer.copies import Copy
from tokenblend.documents.tokenizer.engines import TokenizerFiles
from tokenblend.errors import BlendFileError, TokenblendError, TransientError
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import read_record
from tokenblend.store.tokenizers import Tokenizer, tokenizer_folder_key

FILES = ["backend.json", "saved/tokenizer.json", "saved/tokenizer_config.json", MANIFEST]
hub, only_loopback = loopback_hub.hub, loopback.only_loopback
load_in_a_child = pinning._load


def save(folder, model_max_length=1000):
    """A tiny tokenizer with Pythia's structure."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({token: id for id, token in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_tokens(["  "])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>", model_max_length=model_max_length)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def name(tmp_path):
    return save(tmp_path / "tokenizer")


@pytest.fixture(autouse=True)
def loads(tmp_path, tmp_path_factory, monkeypatch):
    """The names that were loaded with `transformers`, which happens in this process to save its import."""
    names = []

    def load(name, commit, trust_remote_code):
        names.append(name)
        folder = Folder(str(tmp_path_factory.mktemp("loaded")))
        try:
            loaded = describe.load_with_transformers(name, commit, trust_remote_code)
        except (OSError, ValueError) as error:
            raise BlendFileError(str(error)) from error
        tokenizer = describe.describe(loaded, folder)
        return Copy(tokenizer, {file: folder.read(file) for file in tokenizer.files})

    monkeypatch.setenv("TOKENBLEND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pinning, "_load", load)
    return names


def pin(name, store, **options):
    return pinning.pin_tokenizer(name, Store(Folder(str(store))), False, **options)


def contents(pinned):
    return {file: Folder(pinned.folder).read(file) for file in FILES}


def flip(folder, file):
    """Change one digit, which leaves the size as it was and the JSON valid."""
    data = bytearray(Folder(str(folder)).read(file))
    data[data.index(b"1000" if "config" in file else b"257")] ^= 2
    Folder(str(folder)).write(file, data)


def test_a_new_store_is_filled_from_the_cache_unless_forced(tmp_path, name, loads):
    first, second = pin(name, tmp_path / "a"), pin(name, tmp_path / "b")
    assert len(loads) == 1 and contents(first) == contents(second) and second.folder.startswith(f"{tmp_path}/b/")
    shutil.rmtree(tmp_path / "cache")
    assert pin(name, tmp_path / "b") == second and len(loads) == 1
    pin(name, tmp_path / "c")
    assert pin(name, tmp_path / "b", force=True) == second and len(loads) == 3


@pytest.mark.parametrize("file", FILES)
def test_a_flipped_bit_in_the_store_is_repaired_from_the_cache(tmp_path, name, loads, caplog, file):
    right = contents(first := pin(name, tmp_path / "a"))
    flip(first.folder, file)
    assert pin(name, tmp_path / "a") == first and contents(first) == right
    assert len(loads) == 1 and f"{file} is damaged" in caplog.text


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("damage", [flip, lambda folder, file: (folder / file).unlink()], ids=["flipped", "deleted"])
def test_a_damaged_cache_is_not_used_and_is_repaired(tmp_path, name, loads, file, damage):
    right = contents(pin(name, tmp_path / "a"))
    damage(*tmp_path.glob("cache/pinned/tokenizers/*"), file)
    assert [contents(pin(name, tmp_path / store)) for store in "bc"] == [right, right] and len(loads) == 2


def test_a_cache_that_cannot_be_written_or_read_fails_nothing(tmp_path, name, caplog):
    (tmp_path / "cache").write_text("a file stops root too")
    right = contents(pin(name, tmp_path / "a"))
    assert "without the tokenizer cache" in caplog.text
    (tmp_path / "cache").unlink()
    pin(name, tmp_path / "b")
    [memo] = tmp_path.glob("cache/pinned/memos/tokenizers/*")
    memo.write_text('{"format_version": 99}')
    assert contents(pin(name, tmp_path / "c")) == right


def test_an_engine_refuses_a_file_that_was_damaged_after_pinning(tmp_path, name):
    flip(folder := pin(name, tmp_path / "a").folder, "backend.json")
    with pytest.raises(TokenblendError, match=r"backend\.json is damaged"):
        TokenizerFiles.at(folder).read("backend.json")


def test_saved_files_of_equal_size_get_a_folder_of_their_own(tmp_path, name):
    before = contents(first := pin(name, tmp_path / "a"))
    second = pin(save(name, model_max_length=2000), tmp_path / "a")
    assert tokenizer_folder_key(second.tokenizer) == Path(first.folder).name != Path(second.folder).name
    assert json.loads(contents(second)["saved/tokenizer_config.json"])["model_max_length"] == 2000
    assert contents(first) == before and second.tokenizer.key == first.tokenizer.key
    assert pin(save(name), tmp_path / "a") == first


def test_runs_at_the_same_time_agree(tmp_path, name):
    with ThreadPoolExecutor(6) as pool:
        pinned = list(pool.map(lambda store: pin(name, tmp_path / store), "aabbcc"))
    assert [contents(one) for one in pinned] == [contents(pin(name, tmp_path / "d", force=True))] * 6


def test_a_remote_store_is_downloaded_only_when_its_listing_changes(tmp_path, name, monkeypatch):
    right = contents(first := pin(name, store := f"memory://{tmp_path.name}"))
    read, names = Folder.read, []
    monkeypatch.setattr(Folder, "read", lambda folder, name: names.append(name) or read(folder, name))
    assert pin(name, store) == first and MANIFEST in names and "backend.json" not in names
    flip(first.folder, "backend.json")
    assert contents(pin(name, store)) == right


def test_the_first_releases_folder_keeps_its_name_and_gains_checksums(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old", symlinks=True)
    [folder] = fixture.glob("store/tokenizers/*")
    before = read_record(Folder(str(folder)), MANIFEST, Tokenizer)
    assert not before.checksums and tokenizer_folder_key(before) == folder.name
    after = pin(str(fixture / "bytes.json"), fixture / "store")
    assert (after.folder, after.tokenizer.key) == (str(folder), before.key)
    assert read_record(Folder(str(folder)), MANIFEST, Tokenizer).checksums.keys() == before.files.keys()


@pytest.mark.slow
def test_a_hub_tokenizer_follows_its_branch_and_outlasts_the_hub(tmp_path, name, hub, monkeypatch, caplog):
    monkeypatch.setattr(pinning, "_load", load_in_a_child)  # here, `transformers` has the real Hub's address already
    hub.add_tokenizer("org/tiny", name)
    first = pin("org/tiny", tmp_path / "a")
    hub.add_tokenizer("org/tiny", save(name, model_max_length=20))
    second = pin("org/tiny", tmp_path / "a")
    assert second.commit == hub.revisions["org/tiny"]["main"][0] != first.commit
    by_commit = pin(f"org/tiny@{first.commit}", tmp_path / "a")
    assert contents(by_commit) == contents(first) != contents(second)
    with pytest.raises(BlendFileError, match="cannot load org/tiny@000"):
        pin(f"org/tiny@{'0' * 40}", tmp_path / "a")
    hub.close()
    assert pin(f"org/tiny@{first.commit}", tmp_path / "a") == by_commit and "Cannot reach" not in caplog.text
    assert pin("org/tiny", tmp_path / "a") == second
    assert contents(pin("org/tiny", tmp_path / "b")) == contents(second)
    with pytest.raises(TransientError, match="Cannot reach the Hub"):
        pin("org/other", tmp_path / "a")


@pytest.mark.slow
def test_a_rate_limit_on_the_tokenizer_is_waited_out_aloud(tmp_path, name, hub, monkeypatch, caplog):
    monkeypatch.setattr(pinning, "_load", load_in_a_child)
    monkeypatch.setattr("time.sleep", (waits := []).append)
    hub.add_tokenizer("org/tiny", name)
    hub.commit("org/tiny", {"chat_template.jinja": b"{{ messages }}"})
    hub.fail(r"/api/models/org/tiny\?", 429, headers={"RateLimit": '"api";r=0;t=7'})
    hub.fail("chat_template.jinja", 429, headers={"RateLimit": '"resolvers";r=0;t=9'})
    assert pin("org/tiny", tmp_path / "a").tokenizer.chat_templates == {"default": "{{ messages }}"}
    assert waits == [7, 9] and "Trying again in 7 s" in caplog.text and "Trying again in 9 s" in caplog.text


def test_a_cached_tokenizer_needs_no_heavy_import_and_no_thread(tmp_path, name):
    pin(name, tmp_path / "a")
    script = f"""
import os, sys, psutil
from tokenblend.documents.tokenizer import engines, pinning
pinned = pinning.pin_tokenizer({name!r}, pinning.Store(pinning.Folder({str(tmp_path / "b")!r})), False)
assert not {{"transformers", "prefect", "tokenizers", "fastokens"}} & set(sys.modules)
files, threads = engines.TokenizerFiles.at(pinned.folder), psutil.Process().num_threads()
engines.load_engine("fastokens", files).encode(["ab " * 100_000], False)
assert os.environ["FASTOKENS_BPE_THREADS"] == "1"
print(psutil.Process().num_threads() - threads)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr
