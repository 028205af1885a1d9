"""The printed arguments lead each trainer to its files, whatever the names and paths are."""

import ctypes
import glob
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import texts
from tokenblend.export.formats.advice import safe_names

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


@pytest.mark.slow
def test_modded_nanogpt_gets_its_fields_once_it_has_enough_shards_and_validation(project):
    held = project.write("held.jsonl", [f"{n}" + " a" * 10_000 for n in range(1050)])
    keys = {"outputs": {"llmc": {"shard_tokens": 3000}}, "validation": {"path": held}, "output_dir": AWKWARD}
    result = project.run(project.write("a.jsonl", texts(200)), **keys)
    exec(result.trainer_arguments["modded_nanogpt"], {}, fields := {})
    folder = Path(result.output_dir, "versions", result.version, "llmc")
    assert glob.glob(fields["val_files"]) == [f"{folder}/blend_val_000000.bin"]
    assert sorted(glob.glob(fields["train_files"])) == sorted(map(str, folder.glob("*_train_*"))) != []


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
