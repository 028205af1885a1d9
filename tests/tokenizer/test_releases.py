"""An untested release of a fast engine is used only once it has passed a comparison on the tokenizer."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import ROOT, digest, expected_ids, read_prefix, texts
from support.releases import install_wrong_fastokens
from tokenblend.documents.tokenizer import comparison, engines
from tokenblend.documents.tokenizer.structures import BYTE_LEVEL_SPLITS
from tokenizer.test_exactness import added, byte_level, sentencepiece

_END = [added("<|end|>", "special")]
_STRUCTURES = {
    "fastokens": lambda: byte_level(BYTE_LEVEL_SPLITS["llama3"], added_tokens=_END, merging="a"),
    "gigatoken": lambda: sentencepiece("first", _END),
}


def test_the_tested_releases_are_those_that_the_tests_install():
    pinned = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text()))
    assert engines.TESTED_RELEASES.items() <= pinned.items()


@pytest.fixture
def untested(tmp_path, monkeypatch):
    """Makes the installed release of an engine an untested one, and gives a tokenizer that no process has seen."""

    def make(name, sweeps=False):
        if not sweeps:
            monkeypatch.setattr(comparison, "code_points", lambda: list("a1\u4e2d"))
        monkeypatch.setitem(engines.TESTED_RELEASES, name, "0.0")
        (tmp_path / "backend.json").write_text(json.dumps(_STRUCTURES[name]()))
        return engines.TokenizerFiles.at(str(tmp_path))

    return make


@pytest.mark.parametrize("name", _STRUCTURES)
def test_a_release_that_agrees_is_used(untested, name):
    assert type(engines.load_engine(name, untested(name))) is engines.ENGINES[name]


class Panic(BaseException):
    pass


def _panic(right, engine, texts, parse):
    raise Panic


_FAULTS = {
    "a panic": _panic,
    "special tokens in text": lambda right, engine, texts, parse: right(engine, texts, True),
    "a long text": lambda right, engine, texts, parse: right(engine, [text[:4096] for text in texts], parse),
    "one rare character": lambda right, engine, texts, parse: right(
        engine, [text.replace("\U0001e4f0", "1") for text in texts], parse
    ),
}


@pytest.mark.parametrize("fault", _FAULTS)
def test_the_reference_stands_in_for_one_that_does_not(untested, monkeypatch, caplog, fault):
    right = engines.Gigatoken.encode
    monkeypatch.setattr(engines.Gigatoken, "encode", lambda *arguments: _FAULTS[fault](right, *arguments))
    files = untested("gigatoken", sweeps=fault == "one rare character")
    assert type(engines.load_engine("gigatoken", files)) is engines.Reference
    assert "pip install gigatoken==0.0" in caplog.text


def test_a_moved_word_boundary_fails_though_this_vocabulary_hides_it(untested, monkeypatch):
    files = untested("fastokens")

    def with_qwens_rule(files):
        folder = files.folder / "wrong"
        folder.write("backend.json", files.backend.replace(b"{1,3}", b""))
        return engines.Fastokens(engines.TokenizerFiles.at(folder.url))

    monkeypatch.setitem(engines.ENGINES, "fastokens", with_qwens_rule)
    assert with_qwens_rule(files).encode(["1234"], False)[0].tolist() == [16, 17, 18, 19]
    assert type(engines.load_engine("fastokens", files)) is engines.Reference


_RUN = """
import json, logging, support
logging.getLogger("tokenblend").addHandler(logging.StreamHandler())
logging.getLogger("tokenblend").setLevel("INFO")
result = support.run_steps("blend.yaml", backend=None, workers=1)
print(json.dumps([result.engine, result.warnings, [vars(source) for source in result.sources]], default=str))
"""


@pytest.mark.slow
def test_a_run_with_a_wrong_release_is_right_keeps_its_chunks_and_compares_once(project):
    old, new = project.write("old.jsonl", texts(9)), project.write("new.jsonl", texts(9, "new"))
    before = project.run(old)
    chunks = {chunk: chunk.read_bytes() for chunk in project.store.glob("chunks/*/*/*")}
    install_wrong_fastokens(project.root / "site")
    project.blend(old, new)
    environment = os.environ | {"PYTHONPATH": f"{project.root / 'site'}:{ROOT / 'tests'}"}
    environment["TOKENBLEND_CACHE"] = str(project.root / "cache")
    done = subprocess.run([sys.executable, "-c", _RUN], cwd=project.root, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    engine, warnings, sources = json.loads(done.stdout)
    assert engine == "tokenizers" and [one for one in warnings if re.match("fastokens 9.0 .*pip install", one)]
    assert read_prefix(sources[1]["train"][0]) == expected_ids(texts(9, "new"))
    assert digest({"sources": sources[:1]}) == digest(before)
    assert chunks and all(chunk.read_bytes() == data for chunk, data in chunks.items())
    # The driver and its worker each needed the answer.
    assert done.stderr.count(b"is untested") == 1 and b"fastokens 9.0 gives other ids" in done.stderr
