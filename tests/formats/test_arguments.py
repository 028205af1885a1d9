"""The printed arguments lead each trainer to its files, whatever the names and paths are."""

import ctypes
import glob
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import EOS, texts
from support.trainers import llmc_tokens, shell_words
from tokenblend.export.formats.advice import safe_names
from tokenblend.limits import LIMITS

AWKWARD = "it's [a] {b,c}*"


def c_glob(pattern, flags=0):
    class Found(ctypes.Structure):
        _fields_ = (
            ("count", ctypes.c_size_t),
            ("paths", ctypes.POINTER(ctypes.c_char_p)),
            ("rest", ctypes.c_char * 99),
        )

    found = Found()
    ctypes.CDLL(None).glob(pattern.encode(), flags, None, ctypes.byref(found))
    return [path.decode() for path in found.paths[: found.count]]


def run(project, format, **options):
    keys = {"outputs": {format: options}, "validation": {"documents": 9}, "output_dir": AWKWARD}
    result = project.run(project.write("a.jsonl", texts(200)), **keys)
    return result.trainer_arguments, f"{result.output_dir}/versions/{result.version}/{format}"


def by_flag(arguments, expand):
    if expand is glob.glob:  # the Python scripts
        arguments, rest = arguments.split(" --overfit_single_batch ")
        assert rest == "0"
    words = shlex.split(arguments)
    return dict(zip(words[::2], map(expand, words[1::2]), strict=True))


def test_llmc_has_arguments_for_each_of_its_trainers(project):
    arguments, folder = run(project, "llmc")
    train, valid = [f"{folder}/blend_train_000001.bin"], [f"{folder}/blend_val_000000.bin"]
    assert by_flag(arguments["llmc"], c_glob) == {"-i": train, "-j": valid}
    assert by_flag(arguments["llmc_python"], glob.glob) == {"--input_bin": train, "--input_val_bin": valid}
    exec(arguments["modded_nanogpt"], {}, fields := {})
    assert not fields and "two or more training shards" in arguments["modded_nanogpt"]
    assert "Raise `validation`" in arguments["modded_nanogpt"]
    assert "two or more" not in run(project, "llmc", shard_tokens=3000)[0]["modded_nanogpt"]


def test_modded_nanogpt_is_given_no_document_that_it_would_cut(project):
    def reasons(words, **keys):
        data = project.write("a.jsonl", ["b" + " a" * (words - 1), *texts(9)])
        return project.run(data, outputs=["llmc"], **keys).trainer_arguments["modded_nanogpt"]

    assert "one has 897. Add `max_document_tokens: 895` and `overlong: split`" in reasons(896)
    assert "change the mix" not in reasons(895) + reasons(5000, max_document_tokens=895, overlong="split")


def test_the_spacing_of_delimiters_is_that_of_the_files(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "batch_tokens", 700)
    data = project.write("a.jsonl", texts(2000, words=9) + texts(6, "long", words=2000))
    project.run(data, outputs={"llmc": {"shard_tokens": 25_000}})
    shards = project.manifest()["exports"]["llmc"]["shards"]
    assert len(shards) > 1
    for shard in shards:
        is_start = np.array(llmc_tokens(project.out / "current/llmc" / shard["name"])) == EOS
        starts = np.flatnonzero(is_start)
        assert shard["spacing"] == {
            "delimiter_id": EOS,
            "longest_tokens": np.diff([0, *starts, len(is_start)]).max(),
            "most_documents": max(is_start[start : start + 16_385].sum() for start in starts),
        }


@pytest.mark.slow
def test_modded_nanogpts_lines_fit_its_sizes_to_the_data(project):
    held = project.write("held.jsonl", [f"{n}" + " a" * 10_000 for n in range(1050)])
    data = project.write("a.jsonl", [f"{n} b" + " a" * 97 for n in range(500)])
    keys = {"outputs": {"llmc": {"shard_tokens": "5M"}}, "target_tokens": "10M", "max_epochs": 300}
    result = project.run(data, validation={"path": held}, output_dir=AWKWARD, **keys)
    exec(result.trainer_arguments["modded_nanogpt"], scope := {"args": (args := SimpleNamespace())})
    folder = Path(result.output_dir, "versions", result.version, "llmc")
    assert glob.glob(args.val_files) == [f"{folder}/blend_val_000000.bin"]
    assert sorted(glob.glob(args.train_files)) == sorted(map(str, folder.glob("*_train_*"))) != []
    assert 8e6 < 8 * (args.num_scheduled_iterations * 32_768 + 15 * 49_152) < 9.2e6
    assert 14 * args.val_batch_size < 10_500_000 and scope["BOS_ID"] == EOS
    assert scope["TRAIN_MAX_NUM_DOCS"] == {16_384: 192, 32_768: 352, 49_152: 512, args.val_batch_size // 8: 672}


def test_32_bit_llmc_shards_have_only_the_arguments_of_train_llama3(project):
    arguments, folder = run(project, "llmc", header="llama3")
    assert list(arguments) == ["llmc"]
    assert by_flag(arguments["llmc"], glob.glob) == {
        "--input_bin": [f"{folder}/blend_train_000001.bin"],
        "--input_val_bin": [f"{folder}/blend_val_000000.bin"],
    }


def test_llmqs_patterns_survive_its_brace_expansion(project):
    arguments, folder = run(project, "llmq")
    glob_brace = 1 << 10
    pairs = (word.split("=", 1) for word in shlex.split(arguments["llmq"]))
    assert {flag: c_glob(pattern, glob_brace) for flag, pattern in pairs} == {
        "--train-file": [f"{folder}/train-000.bin"],
        "--eval-file": [f"{folder}/eval.bin"],
    }


def test_llmqs_python_script_gets_patterns_relative_to_wherever_it_starts(project, monkeypatch):
    arguments, folder = run(project, "llmq")
    for start in (project.root, Path(folder), Path("/usr/lib")):
        monkeypatch.chdir(start)
        pairs = (word.split("=", 1) for word in shell_words(arguments["llmq_python"]))
        assert {flag: [str(path.resolve()) for path in Path().glob(pattern)] for flag, pattern in pairs} == {
            "--train-file": [f"{folder}/train-000.bin"],
            "--eval-file": [f"{folder}/eval.bin"],
        }


@given(st.lists(st.text() | st.sampled_from(["a", "a-2", "a b", "a_b", "-a", "source", "中文"])))
def test_safe_names_are_distinct_and_safe_ones_stay(names):
    safe = safe_names(names)
    assert len(set(safe)) == len(names)
    assert all(re.fullmatch(r"\w[\w.-]*", name, re.ASCII) for name in safe)
    assert all(safe[names.index(name)] == name for name in {"a", "a-2", "a_b", "source"} & set(names))


def test_only_megatron_lm_gets_the_phase_flags(project):
    stages = [{"name": name, "target_tokens": 2000} for name in ("main", "anneal")]
    keys = {"stages": stages, "validation": {"documents": 5}, "trainer": {"seq_length": 50, "global_batch_size": 4}}
    for stage in project.run(project.write("a.jsonl", texts(200)), **keys).stages:
        phased = [name for name, text in stage.trainer_arguments.items() if "--phase-transition-iterations 10" in text]
        assert phased == ["megatron", "megatron_loss_per_source"]
