"""Loadable: what stops a trainer is not printed, and an output that no trainer can load is not published."""

import copy
import html
import json
import re
import shlex

import pytest

from support import expected_ids, reference, run_steps, sweep_steps, texts
from tokenblend.cli.main import main
from tokenblend.tools.args import arguments_for

WIDE = {"seq_length": 4096, "world_size": 8}
SOME = {"documents": 5}


@pytest.fixture
def data(project):
    return project.write("a.jsonl", texts(300))


def words(arguments):
    """What a shell would pass to the trainer."""
    return shlex.split(arguments, comments=True)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"outputs": ["megatron"], "trainer": {"split": "969,30,1"}}, "would hang with --split 969,30,1"),
        ({"outputs": ["megatron", "llmc"], "trainer": WIDE}, "every shard needs 32,769"),
        ({"outputs": ["llmc"], "trainer": {"seq_length": 1024}, "validation": SOME}, "refuses blend_val_000000.bin"),
        ({"outputs": ["llmq"], "trainer": WIDE}, "needs 36,865"),
        ({"outputs": ["llmq"], "trainer": {"seq_length": 1024, "batch_size": 32}}, "needs 33,793"),
        ({"outputs": ["llmq"], "trainer": {"seq_length": 1024}, "validation": SOME}, "llmq cannot load eval.bin"),
        ({"outputs": {"llmq": {"pad_to": 128}}, "trainer": {"seq_length": 256}}, "Make `pad_to` equal"),
        ({"outputs": {"packed_parquet": {"seq_length": 512}}, "trainer": {"seq_length": 256}}, "does not cut them"),
        ({"outputs": ["packed_parquet"], "trainer": {"seq_length": 256, "batch_size": 2}}, "micro batch of 1"),
        ({"outputs": ["nanotron"], "trainer": {"seq_length": 20_000}}, "nanotron finds no sample"),
        ({"outputs": ["olmo_core"], "trainer": {"seq_length": 20_000}}, "OLMo-core finds no sample"),
        ({"outputs": ["llmc"], "trainer": WIDE, "stages": [{"name": "end", "target_tokens": 5000}]}, "in stage end"),
    ],
)
def test_a_named_output_that_no_trainer_can_load_stops_the_run(project, data, keys, reason):
    before = project.run(data)
    assert reason in project.error(data, **keys)
    assert project.manifest()["version"] == before.version
    assert [folder.name for folder in (project.out / "versions").iterdir()] == [before.version]


@pytest.mark.parametrize(
    ("keys", "entries", "reason"),
    [
        ({}, ["gpt_neox"], "Add `validation"),
        ({"validation": SOME, "trainer": {"seq_length": 64, "world_size": 8}}, ["megatron_loss_per_source"], "513"),
        ({"outputs": ["llmq"]}, ["llmq", "llmq_python"], "Add `validation`"),
        (
            {"outputs": ["llmq"], "trainer": {"seq_length": 16, "batch_size": 10}, "validation": SOME},
            ["llmq_python"],
            "needs 321",
        ),
        ({"outputs": ["llmc"]}, ["llmc", "modded_nanogpt"], "`validation`"),
        ({"outputs": ["hf"], "output_dir": "memory://far/out"}, ["hf"], "`tokenblend copy DIR DEST`"),
        ({"outputs": ["nanotron"], "output_dir": "out[1]"}, ["nanotron"], "`tokenblend copy`"),
        (
            {"outputs": ["megatron"], "store": "memory://loadable"},
            ["megatron", "megatron_bridge", "modelopt", "gpt_neox"],
            "Megatron cannot read memory://",
        ),
    ],
)
def test_only_the_arguments_that_would_fail_give_way_to_the_reason(project, data, keys, entries, reason):
    arguments = project.run(data, **keys).trainer_arguments
    assert [entry for entry, text in arguments.items() if not words(text)] == entries
    assert all(reason in arguments[entry] for entry in entries)


def test_the_default_output_is_published_with_the_reason_wherever_its_arguments_would_be(project, data, capsys):
    reason = "a has 300 documents, so Megatron would hang with --split 969,30,1"
    result = project.run(data, trainer={"split": "969,30,1"})
    assert all(reason in text and not words(text) for text in result.trainer_arguments.values())
    assert reason in html.unescape((project.out / "report.html").read_text())
    for command in (["run", str(project.root / "blend.yaml")], ["args", str(project.out)]):
        assert main(command) == 0
        printed = capsys.readouterr().out
        assert reason in printed and "data_blend.txt" not in printed and "another trainer" not in printed
        assert main([*command, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["trainer_arguments"] == result.trainer_arguments


def test_stages_and_sweeps_add_nothing_to_a_reason(project, data):
    trainer = {"split": "969,30,1", "seq_length": 50, "global_batch_size": 4}
    [stage] = run_steps(project.blend(data, trainer=trainer, stages=[{"name": "end", "target_tokens": 2000}])).stages
    assert "--train-samples" not in stage.trainer_arguments["megatron"]
    other = project.write("b.jsonl", texts(300, "b"))
    assert sweep_steps(project.blend(data, other, trainer=trainer, target_tokens=5000), variants=2).variants
    assert not list(project.out.glob("sweep/arguments/*"))


def test_packs_without_validation_do_not_validate_on_the_recipes_data(project, data):
    keys = {"outputs": {"packed_parquet": {"seq_length": 512}}}
    assert "validation.eval_iters=0" in words(project.run(data, **keys).trainer_arguments["packed_parquet"])
    assert "eval_iters=32" in project.run(data, **keys, validation=SOME).trainer_arguments["packed_parquet"]


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"trainer": {"seq_length": 10**6}}, "no more than one sequence"),
        ({"trainer": {"split": "99,1,0"}, "validation": SOME}, "Remove `trainer.split`"),
        ({"outputs": ["llmq"], "validation": SOME}, "With sequences of 1,024 tokens, llmq cannot load eval.bin"),
        (
            {"outputs": {"packed_parquet": {"seq_length": 500, "pad_seq_to_mult": 8}}},
            "no multiple of `pad_seq_to_mult`",
        ),
        ({"outputs": {"hf": {"seq_length": 512}}, "trainer": {"seq_length": 256}}, "in hf do not fit"),
        ({"outputs": ["megatron"], "prompt_field": "text", "response_field": "text"}, "cannot carry the loss mask"),
        ({"store": "my store"}, "Megatron splits data_blend.txt on spaces"),
    ],
)
def test_what_may_surprise_is_a_warning_beside_the_arguments(project, data, keys, warning):
    assert not project.run(data).warnings
    result = project.run(data, **keys)
    assert warning in "\n".join(result.warnings)
    assert not next(iter(result.trainer_arguments.values())).startswith("# No arguments")


@pytest.mark.slow
def test_many_prefixes_need_more_open_files_and_are_too_many_for_neox(project):
    sources = [project.write(f"{n}.jsonl", texts(3, f"s{n}", words=3)) for n in range(255)]
    result = project.run(*sources, validation={"documents": 1})
    assert "ulimit -n 3319" in "\n".join(result.warnings) and words(result.trainer_arguments["megatron"])
    assert "at most 254 prefixes" in result.trainer_arguments["gpt_neox"]


def test_documents_that_end_in_the_pad_token_rule_out_megatron(project, data):
    tokenizer = copy.deepcopy(reference())
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder := str(project.root / "padded"))
    result = project.run(data, tokenizer=folder, eod_token="<pad>")
    for arguments in (result.trainer_arguments, arguments_for(str(project.out)).trainer_arguments):
        assert "with the pad token" in arguments["megatron"] and not words(arguments["megatron"])
    assert "with the pad token" in project.error(data, tokenizer=folder, eod_token="<pad>", outputs=["megatron"])


def test_trainable_tokens_are_all_tokens_where_no_output_carries_the_mask(project, capsys):
    pairs = {"path": project.write("a.jsonl", [{"q": "Go on.", "a": text} for text in texts(20)])}
    pairs |= {"prompt_field": "q", "response_field": "a"}
    source = project.source(pairs, outputs=["megatron"])
    assert source.trainable_tokens == source.tokens
    result = project.run(pairs)
    assert result.sources[0].trainable_tokens == sum(map(len, expected_ids(texts(20)))) < source.tokens
    assert not result.warnings and main(["run", str(project.root / "blend.yaml")]) == 0
    assert re.findall("Arguments for (.+):", capsys.readouterr().out) == ["hf"]
    assert "cannot carry the loss mask" in "".join(arguments_for(str(project.out)).warnings)
