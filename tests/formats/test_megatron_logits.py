"""The tars against megatron-core's own samples, `torch.load`, and a direct forward pass on each piece."""

import hashlib
import io
import itertools
import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backports import zstd
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import tokenblend
from support import SMOL, InThisProcess, ids_of, reference, run_steps, sweep_steps, texts
from support import models as tiny
from tokenblend.cli.main import main
from tokenblend.errors import BlendFileError
from tokenblend.export.batches import Vocabulary
from tokenblend.export.formats.format import export_format
from tokenblend.flows.ranks import annotate_share
from tokenblend.limits import LIMITS
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.tools.args import arguments_for
from tokenblend.tools.inspect import inspect
from tokenblend.tools.verify import verify

models = tiny.models

LENGTH = 16


def flags_of(arguments):
    """The words after each flag."""
    flags = {}
    for word in shlex.split(arguments):
        if word.startswith("--"):
            words = flags[word[2:]] = []
        else:
            words.append(word)
    return flags


def data_config(flags):
    if "split" in flags:
        words = flags.get("data-path") or Path(*flags["data-args-path"]).read_text().split()
        return {"blend": get_blend_from_list(words), "split": flags["split"][0]}
    words = flags.get("train-data-path") or json.loads(Path(*flags["per-split-data-args-path"]).read_text())["train"]
    return {"blend_per_split": [get_blend_from_list(words), None, None]}


def served_pieces(flags, samples):
    """Each sample that megatron-core serves, cut where its documents end."""
    config = GPTDatasetConfig(
        random_seed=int(*flags["seed"]),
        sequence_length=int(*flags["seq-length"]),
        mid_level_dataset_surplus=float(*flags.get("mid-level-dataset-surplus", [0.005])),
        tokenizer=SimpleNamespace(eod=-1, vocab_size=1 << 17, unique_identifiers={}),
        **dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False),
        **data_config(flags),
    )
    train = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]
    for number in range(samples):
        prefix, tokens = train, train[number]["tokens"].numpy()
        if isinstance(train, BlendedDataset):
            prefix, number = train.datasets[train.dataset_index[number]], train.dataset_sample_index[number]
        (first, offset), (last, _) = prefix.sample_index[prefix.shuffle_index[number] :][:2]
        ends = np.cumsum(prefix.dataset.sequence_lengths[prefix.document_index[first:last]]) - offset
        yield [piece.tolist() for piece in np.split(tokens, ends) if len(piece)]


def expected_hash(flags):
    config = data_config(flags)
    prefixes, weights = config.get("blend") or config["blend_per_split"][0]
    weighted = [[weight, Path(prefix).stem] for weight, prefix in zip(weights, prefixes, strict=True)]
    blend = {"kind": "blend", "blend": weighted} if "split" in flags else {"kind": "blend_per_split", "train": weighted}
    identifiers = {"seed": int(*flags["seed"]), "train_samples": int(*flags["train-samples"]), "blend": blend}
    return hashlib.md5(json.dumps(identifiers, separators=(",", ":")).encode()).hexdigest()


def saved_rows(flags):
    """The ids and log-probs of each sample, by its number."""
    rows = {}
    for path in Path(*flags["logits-load-dir"]).iterdir():
        rank, start, end = map(int, re.fullmatch(r"dp(\d+)__(\d+)-(\d+)\.tar", path.name).groups())
        with tarfile.open(path, "r|*") as archive:
            members = {member.name: archive.extractfile(member).read() for member in archive}
        meta = json.loads(next(iter(members.values())))
        assert meta["hash"] == expected_hash(flags)
        batch = meta["saver"]["gbs_save"]
        assert int(*flags["global-batch-size"]) % batch == 0 and batch == meta["saver"]["dp_size_save"]
        for first in range(start, end, batch):
            data = zstd.decompress(members[f"{first}-{first + batch}.pt.zst"])
            saved = torch.load(io.BytesIO(data), weights_only=True)
            low = saved["indices_low"].long().numpy()
            high = np.unpackbits(saved["bit_17"].numpy(), count=low.size).reshape(low.shape).astype(np.int64)
            assert saved["format_version"] == 2 and first + rank not in rows
            rows[first + rank] = (high << 16 | low)[:, 0], saved["values"].float().numpy()[:, 0]
    return rows


def assert_aligned(arguments, teacher, samples):
    """Check that the tars hold exactly these samples. Gives their pieces."""
    flags = flags_of(arguments)
    assert flags["micro-batch-size"] == ["1"] and "dataloader-inter-document-masking" in flags
    rows, served = saved_rows(flags), list(served_pieces(flags, len(samples)))
    assert sorted(rows) == list(samples)
    for sample, pieces in zip(samples, served, strict=True):
        ends = np.cumsum(list(map(len, pieces)))[:-1]
        for piece, ids, logprobs in zip(pieces, *(np.split(values, ends) for values in rows[sample]), strict=True):
            tiny.assert_direct(teacher, piece, ids, logprobs)
    return served


def sources(project):
    """Documents of one token, of less than a sample, and of several samples."""
    short = [f"{number}" + " word" * (number % 17) for number in range(24)]
    return [
        {"path": project.write("short.jsonl", short), "weight": 2, "max_epochs": 9},
        {"path": project.write("long.jsonl", texts(6, "long", 24)), "weight": 1, "max_epochs": 9},
    ]


def keys(teacher, **trainer):
    trainer = {"seq_length": LENGTH, "global_batch_size": 4, **trainer}
    return {"teacher": {"model": teacher, "top_k": 5}, "outputs": ["megatron_logits"], "trainer": trainer}


@pytest.mark.parametrize(
    ("trainer", "others", "count"),
    [
        ({}, {"target_tokens": 400}, 2),
        ({"split": "80,20,0", "seed": 7, "world_size": 2}, {"target_tokens": 640}, 2),
        ({"world_size": 4}, {"target_tokens": 300, "validation": {"documents": 1}}, 2),
        ({}, {"target_tokens": 200, "validation": {"documents": 1}}, 1),
    ],
)
def test_each_row_is_the_teachers_on_what_megatron_serves(project, models, monkeypatch, trainer, others, count):
    monkeypatch.setattr(LIMITS, "logits_file_tokens", 7 * LENGTH)
    monkeypatch.setattr(LIMITS, "batch_tokens", 3 * LENGTH)
    result = project.run(*sources(project)[:count], **keys(models.folder(), **trainer), **others)
    samples = range(others["target_tokens"] // LENGTH // 4 * 4)
    assert_aligned(result.trainer_arguments["megatron_logits"], models.folder(), samples)
    assert result.exports["megatron_logits"].tokens == len(samples) * LENGTH
    assert f"--seed {trainer.get('seed', 1234)} " in result.trainer_arguments["megatron_logits"]


def test_a_source_of_several_prefixes(project, models, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_bytes", 300)
    monkeypatch.setattr(LIMITS, "piece_tokens", 50)
    source = project.write("a.jsonl", [{"text": text, "unread": " " * 400} for text in texts(30, words=4)])
    result = project.run(source, **keys(models.folder(), global_batch_size=2))
    assert len(result.sources[0].train) > 1
    samples = range(result.tokens // LENGTH // 2 * 2)
    assert_aligned(result.trainer_arguments["megatron_logits"], models.folder(), samples)


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_megatron_gets_whole_conversations_whatever_rows_keep(project, models, overlong):
    chats = [
        {"messages": [{"role": "user", "content": "why " * asked}, {"role": "assistant", "content": "so " * answered}]}
        for asked, answered in itertools.product([1, 20], [1, 5, 20])
    ]
    source = {"path": project.write("chat.jsonl", chats), "content_field": "messages", "overlong": overlong}
    result = project.run(source, tokenizer=SMOL, **keys(models.folder(SMOL), seq_length=48, global_batch_size=1))
    assert_aligned(result.trainer_arguments["megatron_logits"], models.folder(SMOL), range(result.tokens // 48))


def test_the_teacher_computes_only_the_pieces_that_rows_lack(project, models):
    inputs = sources(project)
    options = keys(models.folder()) | {"target_tokens": 400}
    estimated = tokenblend.plan(project.blend(*inputs, **options))
    in_rows = project.run(*inputs, **options | {"outputs": ["megatron"]})
    counted = tokenblend.plan(project.blend(*inputs, **options))
    result = project.run(*inputs, **options)
    samples = served_pieces(flags_of(result.trainer_arguments["megatron_logits"]), 24)
    documents = [ids for source in result.sources for ids in ids_of(source)]
    seen = {tuple(ids[:length]) for ids in documents for length in range(1, LENGTH + (len(ids) != LENGTH + 1))}
    new = {tuple(piece) for pieces in samples for piece in pieces} - seen
    computed = sum(source.teacher_tokens_computed for source in result.sources)
    assert 0 < computed <= sum(map(len, new)) < 24 * LENGTH
    assert counted.teacher_tokens_to_compute == pytest.approx(computed, abs=2)  # sources may share a last token
    assert counted.teacher_bytes > 24 * LENGTH * 5 * 4
    in_all = computed + sum(source.teacher_tokens_computed for source in in_rows.sources)
    assert estimated.teacher_tokens_to_compute == pytest.approx(in_all, rel=0.2)
    again = project.run(*inputs, **options)
    assert not again.changed and [source.status for source in again.sources] == ["cached", "cached"]
    on_more_gpus = project.run(*inputs, **keys(models.folder(), world_size=2), target_tokens=400)
    assert on_more_gpus.changed and not any(source.teacher_tokens_computed for source in on_more_gpus.sources)


def test_stages_count_their_samples_over_the_whole_run(project, models):
    stages = [{"name": "main", "target_tokens": 200}, {"name": "end", "target_tokens": 130, "weights": {"long": 5}}]
    result = project.run(*sources(project), **keys(models.folder()), stages=stages)
    for stage, samples in zip(result.stages, [range(12), range(12, 20)], strict=True):
        arguments = stage.trainer_arguments["megatron_logits"]
        assert arguments.count("--train-samples 20 --phase-transition-iterations 3 ") == 1
        assert_aligned(arguments, models.folder(), samples)


def test_each_variant_of_a_sweep_gets_its_own_order(project, models):
    table = project.write("given.csv", b"run,short,long\nother,1,3\n")  # the baseline's three repeats follow it
    result = sweep_steps(project.blend(*sources(project), **keys(models.folder()), target_tokens=200), weights=table)
    orders = [
        assert_aligned(variant.trainer_arguments["megatron_logits"], models.folder(), range(12))
        for variant in result.variants
    ]
    assert len({str(order) for order in orders}) == 4


def test_ranks_share_the_pieces_too(project, models):
    blend = project.blend(*sources(project), **keys(models.folder()), target_tokens=200)
    for rank in range(2):
        assert not annotate_share(make_context(load_spec(blend), backend=InThisProcess), rank, 2)
    result = run_steps(blend)
    assert result.status == "complete" and not any(source.teacher_tokens_computed for source in result.sources)


def test_ids_of_17_bits_and_the_pad_token(project):
    words = ["<unk>", "<pad>", "<eos>", *(f"w{number}" for number in range(3, 1 << 17))]
    backend = Tokenizer(WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = str(project.root / "model")
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    tiny.tiny_network("llama", len(words)).save_pretrained(folder)
    source, options = project.write("a.jsonl", [" ".join(words[-40:])]), keys(folder, global_batch_size=1)

    assert "end with the pad token" in project.error(source, tokenizer=folder, eod_token="<pad>", **options)
    assert not (project.store / "tokenized").exists()
    arguments = project.run(source, tokenizer=folder, **options).trainer_arguments["megatron_logits"]
    assert_aligned(arguments, folder, range(2))
    assert {id >> 16 for id in saved_rows(flags_of(arguments))[0][0].flat} == {0, 1}
    padded = {"path": project.write("b.jsonl", ["w7 <pad> " * 10]), "parse_special_tokens": True}
    assert "b has the pad token" in project.error(padded, tokenizer=folder, **options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"teacher": None}, "add `teacher"),
        ({"trainer": {"seq_length": 8}}, "trainer.global_batch_size"),
        ({"trainer": {"seq_length": 8, "global_batch_size": 4, "world_size": 3}}, "multiple of `trainer.world_size`"),
        ({"trainer": {"seq_length": 8, "global_batch_size": 4, "seed": 0}}, "seed"),
    ],
)
def test_a_blend_that_lacks_what_decides_the_order_is_refused(project, changed, message):
    with pytest.raises(BlendFileError, match=message):
        load_spec(project.blend("a.jsonl", **keys("some/model") | changed))


def test_a_vocabulary_past_17_bits_is_refused(project):
    format = export_format(load_spec(project.blend("a.jsonl", **keys("some/model"))).blend, "megatron_logits")
    with pytest.raises(BlendFileError, match=r"17 bits .* large has 131,073"):
        format.check_options(Vocabulary(2**17 + 1, 0, 0, 0, "large"))


def test_a_run_that_was_stopped_writes_only_the_missing_tars(project, models, monkeypatch):
    class StopsAtTheThirdTar(InThisProcess):
        def submit(self, function, *arguments, preload=None):
            if len(list(project.store.glob("exports/*/*.tar"))) == 2:
                raise KeyboardInterrupt
            return super().submit(function, *arguments, preload=preload)

    monkeypatch.setattr(LIMITS, "logits_file_tokens", 3 * LENGTH)
    options = keys(models.folder()) | {"target_tokens": 200}
    with pytest.raises(KeyboardInterrupt):
        project.run(*sources(project), backend=StopsAtTheThirdTar, **options)
    written = {path: path.stat().st_ino for path in project.store.glob("exports/*/*.tar")}
    result = project.run(*sources(project), **options)
    assert len(written) == 2 and written == {path: path.stat().st_ino for path in written}
    assert_aligned(result.trainer_arguments["megatron_logits"], models.folder(), range(12))


def test_the_commands_know_the_tars(project, models, capsys, monkeypatch):
    monkeypatch.setattr("tokenblend.cli.main.gc", SimpleNamespace(set_threshold=lambda _: None, freeze=lambda: None))

    def command(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    inputs = sources(project)
    options = keys(models.folder(), batch_size=2, seed=3)
    project.run(*inputs, **options, target_tokens=100)
    result = project.run(*inputs, **options, target_tokens=200)
    assert any("--micro-batch-size 1" in warning for warning in result.warnings)
    pieces = list(served_pieces(flags_of(result.trainer_arguments["megatron_logits"]), 12))

    tar = inspect(str(project.out), 1, None)[-1]
    assert (tar.name, tar.tokens) == ("megatron_logits/dp0__0-12.tar", 12 * LENGTH)
    by_row = command("trace", project.out, "--export", tar.name, "--row", 5)["samples"][0]["documents"]
    by_step = command("trace", project.out, "--step", 2)["samples"][1]["documents"]
    assert [document["text"] for document in by_row] == reference().batch_decode(pieces[5])
    assert [document["id"] for document in by_row] == [document["id"] for document in by_step][: len(by_row)]

    command("gc", "--store", project.store, "--delete", "--keep-versions", 1)
    assert len(list(project.store.glob("exports/*/*.tar"))) == 1
    assert not project.run(*inputs, **options, target_tokens=200).changed
    command("copy", project.out, project.root / "a copy")
    shutil.rmtree(project.store)
    assert not verify(str(project.root / "a copy")).problems
    copied = arguments_for(str(project.root / "a copy")).trainer_arguments["megatron_logits"]
    assert assert_aligned(copied, models.folder(), range(12)) == pieces
    with open(project.root / "a copy" / tar.name, "r+b") as file:
        file.seek(2000)
        file.write(b"damage")
    assert tar.name in verify(str(project.root / "a copy")).problems[0]
