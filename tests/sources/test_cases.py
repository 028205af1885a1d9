"""Small inputs that other tools get wrong, or that people really bring."""

import hashlib
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support import CASES, EOS, SMOL, digest, expected_ids, ids_of, reference, texts, texts_of
from tokenblend import BlendFileError

CLEAN = ["The café opens at nine.", "    indented()\n\tnext line\n", "line\u2028separator and 中文"]


def test_clean_text_is_kept_as_it_is(project):
    assert ids_of(project.source(CASES / "clean.jsonl")) == expected_ids(CLEAN)


@pytest.mark.parametrize(
    "name",
    [
        "bom_crlf_blank_lines.jsonl",
        "utf16.jsonl",
        "array.json",
        "nan_in_metadata.jsonl",
        "three_frames.jsonl.zst",
        "three_members.json.gz",
        "empty_and_null.jsonl",
    ],
)
def test_the_same_bytes_come_out_however_the_file_was_saved(project, name):
    result = project.run(CASES / name)
    assert digest(result) == digest(project.run(CASES / "clean.jsonl"))
    assert result.sources[0].dropped == ({"empty": 2} if name == "empty_and_null.jsonl" else {})


def test_a_cut_off_file_fails_whatever_the_tolerance(project):
    assert "cut_off.jsonl.zst is cut off" in project.error(CASES / "cut_off.jsonl.zst", max_bad_fraction=1)


def test_a_bad_byte_is_a_bad_record(project):
    error = project.error(CASES / "bad_byte.jsonl")
    assert "bad_byte.jsonl, line 2: not valid UTF-8" in error and "max_bad_fraction" in error
    source = project.source(CASES / "bad_byte.jsonl", max_bad_fraction=0.5)
    assert (texts_of(source), source.dropped) == ([CLEAN[0], CLEAN[2]], {"bad": 1})
    listed = json.loads((project.out / "bad_records.jsonl").read_text())
    assert (listed["file"], listed["line"]) == ("bad_byte.jsonl", 2)


def test_a_lone_surrogate_is_repaired(project):
    source = project.source(CASES / "lone_surrogate.jsonl")
    assert (texts_of(source), source.repaired) == (["half \ufffd an emoji"], 1)


def test_an_lfs_pointer_is_named(project):
    assert "Git LFS pointer" in project.error(CASES / "lfs_pointer.jsonl")


def test_a_spelled_special_token_stays_text(project):
    [ids] = ids_of(project.source(CASES / "spelled_special.jsonl"))
    assert ids.index(EOS) == len(ids) - 1
    assert ids_of(project.source(CASES / "spelled_special.jsonl", compat="megatron")) == [[64, EOS, 65, EOS]]


@pytest.mark.slow
def test_a_byte_that_the_vocabulary_lacks(project):
    source = project.source(CASES / "byte_missing_from_vocab.jsonl", tokenizer=SMOL)
    assert ids_of(source) == expected_ids(["end of transmission \x04 mark"], SMOL)


def test_compat_megatron_gives_megatrons_bytes(project):
    [prefix] = project.source(CASES / "megatron_vector.jsonl", compat="megatron").train
    assert [hashlib.sha256(Path(prefix + suffix).read_bytes()).hexdigest() for suffix in (".bin", ".idx")] == [
        "6f30949a7f6fb31be54d1484afad5a4b8040c69d36fd2d170a660cc36dee1711",
        "ae2e15ced256f20dad1d4377678396c4e2ea6963f1159bdfa4b8c12656677ed9",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_each_special_token_comes_once(project, name):
    documents = ["a", *CLEAN]
    source = project.source(project.write("a.jsonl", documents), tokenizer=name)
    assert ids_of(source) == reference(name)(documents)["input_ids"]


@pytest.mark.slow
def test_a_bare_tokenizer_json_needs_an_end_token_and_is_never_truncated(project):
    backend = Tokenizer.from_str(reference().backend_tokenizer.to_str())
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    path = project.write("bare/tokenizer.json", backend.to_str().encode())
    data = project.write("a.jsonl", texts(3))
    with pytest.raises(BlendFileError, match="eod_token"):
        project.run(data, tokenizer=path)
    assert ids_of(project.source(data, tokenizer=path, eod_token="<|endoftext|>")) == expected_ids(texts(3))


def test_files_of_one_name_in_two_folders_are_both_read(project):
    paths = [project.write(f"data/{folder}/train.jsonl", [folder]) for folder in "ab"]
    for path in (paths, "data", "data/**/*.jsonl", "data/{a,b}/train.jsonl"):
        assert texts_of(project.source({"path": path})) == ["a", "b"]


@pytest.mark.parametrize("count", [50, 51])
def test_a_source_that_would_hang_modelopt_is_named_in_place_of_its_arguments(project, count):
    result = project.run(project.write("a.jsonl", texts(count)))
    start = "# No arguments: a has 50 documents" if count == 50 else "--data_paths 1 "
    assert result.trainer_arguments["modelopt"].startswith(start) and not result.warnings
    assert result.trainer_arguments["megatron"].endswith("--split 100,0,0 --eval-iters 0")
