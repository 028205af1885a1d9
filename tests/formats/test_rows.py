"""Long documents in rows: the three exports that have rows, and `load`, each read as its trainer reads it."""

import itertools
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenblend
from support import EOS, SMOL, expected_ids, ids_of, reference, sweep_steps, texts
from support.trainers import bridge_packs, hf_documents, llmc_tokens, llmq_chunks
from tokenblend.export.rows import best_fit
from tokenblend.tools.inspect import inspect
from tokenblend.tools.trace import Version, trace_row, trace_tokens
from tokenblend.tools.verify import verify

READERS = ["hf", "packed_parquet", "llmq", "load"]
PAIR = {"prompt_field": "q", "response_field": "a"}


def outputs(length, pack=True):
    hf = {"seq_length": length, "pack": pack}
    return {"outputs": {"hf": hf, "packed_parquet": {"seq_length": length}, "llmq": {"pad_to": length}}}


def served(project, reader, length, out="out"):
    """Each piece as a tuple of ids. All pieces here end in a token that is trained on."""
    version = project.root / out / "current"
    if reader == "hf":
        rows = pq.read_table(version / "hf/train-00000.parquet").to_pylist()
        assert max(len(row["input_ids"]) for row in rows) <= length
        return [tuple(ids) for _, ids, _ in hf_documents(rows)]
    if reader == "packed_parquet":
        packs = list(bridge_packs(version / "packed_parquet/train-000.idx.parquet"))
        assert max(sum(len(ids) - 1 for ids, _ in pack) for pack in packs) <= length
        return [tuple(ids) for pack in packs for ids, _ in pack]
    if reader == "llmq":
        rows = llmq_chunks(version / "llmq/train-000.bin", length)
        return [tuple(ids[: np.flatnonzero(np.array(targets) != -100)[-1] + 2]) for ids, targets in rows]
    pieces = []
    for sample in tokenblend.load(version, seq_length=length):
        end = np.flatnonzero(sample["labels"] != -100)[-1] + 1
        starts = np.flatnonzero(sample["position_ids"] == 0)
        pieces += [tuple(ids.tolist()) for ids in np.split(sample["input_ids"][:end], starts[1:])]
    return pieces


def in_pieces(ids, length):
    pieces = [ids[start : start + length] for start in range(0, len(ids), length)]
    if len(pieces[-1]) == 1:
        pieces[-1].insert(0, pieces[-2].pop())
    return list(map(tuple, pieces))


def of_length(tokens, word="word"):
    """A text of so many tokens, with its end token."""
    return " ".join([word] * (tokens - 1))


def conversations(count, tag="q", long_every=2):
    """Every so often one is longer than 64 tokens, by its response or by its prompt."""
    return [
        {
            "q": f"{tag} {n}" + " why" * (80 if n % (3 * long_every) == 0 else 5),
            "a": "so" + " so" * (90 if n % long_every == 0 else 20),
        }
        for n in range(count)
    ]


def test_books_code_and_web_come_out_at_their_weights_with_every_token_in_the_same_pieces(project):
    shapes = {"books": (60, 1500, 50), "code": (120, 400, 30), "web": (300, 100, 20)}
    sources = [
        {"path": project.write(f"{tag}.jsonl", texts(count, tag, words)), "weight": weight}
        for tag, (count, words, weight) in shapes.items()
    ]
    blend = project.blend(*sources, target_tokens=200_000, **outputs(512))
    assert not tokenblend.plan(blend).error
    result = project.run(*sources, target_tokens=200_000, **outputs(512))
    expected = [[piece for ids in ids_of(source) for piece in in_pieces(ids, 512)] for source in result.sources]
    assert [sum(map(len, own)) / result.tokens for own in expected] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    for reader in READERS:
        assert Counter(served(project, reader, 512)) == Counter(itertools.chain(*expected)), reader
    for export in result.exports.values():
        assert [(one.documents, one.tokens) for one in export.sources] == [
            (one.documents, one.tokens) for one in result.sources
        ]
        assert export.truncated_tokens == export.dropped_tokens == 0
    assert not any("rows" in warning for warning in result.warnings)


def test_a_text_goes_on_in_the_next_row_and_no_piece_is_one_token(project):
    rows = [of_length(tokens, word) for tokens, word in ((64, "a"), (65, "b"), (66, "c"), (128, "d"), (129, "e"))]
    project.run(project.write("a.jsonl", rows), overlong="truncate", **outputs(64, pack=False))
    pieces = served(project, "hf", 64)
    ends = [0, *(number + 1 for number, piece in enumerate(pieces) if EOS in piece)]
    documents = sorted((pieces[start:stop] for start, stop in itertools.pairwise(ends)), key=lambda own: own[0][0])
    assert [list(itertools.chain(*own)) for own in documents] == expected_ids(rows)
    assert [list(map(len, own)) for own in documents] == [[64], [63, 2], [64, 2], [64, 64], [64, 63, 2]]
    assert all(sorted(served(project, reader, 64)) == sorted(pieces) for reader in READERS)


@pytest.mark.parametrize("budget", [{"target_tokens": 8000}, {}], ids=["last document", "repeats"])
def test_one_long_book_does_not_move_the_mix(project, budget):
    book, web = project.write("book.jsonl", [of_length(9000, "book")]), project.write("web.jsonl", texts(250))
    keys = {"outputs": outputs(64)["outputs"] | {"llmc": {}, "nanotron": {}}, **budget}
    result = project.run(book, web, **keys)
    for export in result.exports.values():
        assert export.sources[0].tokens / export.tokens == pytest.approx(0.5, abs=0.01)
    [word] = reference().encode(" book")
    tokens = llmc_tokens(project.out / "current/llmc/blend_train_000001.bin")
    assert tokens.count(word) / len(tokens) == pytest.approx(0.5, abs=0.01)
    for reader in READERS:
        tokens = list(itertools.chain(*served(project, reader, 64)))
        assert tokens.count(word) / len(tokens) == pytest.approx(0.5, abs=0.01)


def test_losing_over_a_tenth_stops_the_run_and_the_plan_and_keeps_the_version(project):
    chat = {"path": project.write("chat.jsonl", conversations(60)), **PAIR}
    version = project.run(chat, **outputs(256)).version
    for keys in ({}, {"overlong": "split"}):
        error = project.error(chat, **outputs(64), **keys)
        assert "chat: 48% of its trainable tokens do not fit the" in error and "\n  overlong: drop " in error
        assert "48% of its trainable tokens" in tokenblend.plan(project.root / "blend.yaml").sources[0].error
    assert project.manifest()["version"] == version


def test_a_plan_foresees_the_cuts_of_a_large_source_from_its_sample(project, small_chunks):
    chat = {"path": project.write("chat.jsonl", conversations(600)), **PAIR}
    keys = {"target_tokens": 6000, **outputs(64)}
    assert "of its trainable tokens do not fit" in tokenblend.plan(project.blend(chat, **keys)).sources[0].error
    plan = tokenblend.plan(project.blend(chat, overlong="drop", **keys))
    assert plan.sources[0].cap == pytest.approx(project.source(chat, overlong="drop", **keys).cap, rel=0.2)
    assert plan.sources[0].cap > 20_000 and tokenblend.plan(project.root / "blend.yaml").sources[0].cached


def test_a_small_loss_is_a_warning_until_overlong_is_stated(project):
    chat = {"path": project.write("chat.jsonl", conversations(120, long_every=40)), **PAIR}
    keys = {"outputs": {"hf": {"seq_length": 64}}}
    assert "chat (2 truncated and 1 dropped)" in project.run(chat, **keys).warnings[0]
    assert "would cut its longest" in tokenblend.plan(project.root / "blend.yaml").warnings[0]
    assert not project.run(chat, overlong="truncate", **keys).warnings
    assert not tokenblend.plan(project.root / "blend.yaml").warnings


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
@pytest.mark.parametrize("budget", [{"target_tokens": 20_000, "max_epochs": 1}, {}], ids=["budget", "whole"])
def test_the_shares_and_the_budget_hold_after_conversations_are_cut(project, overlong, budget):
    rows = conversations(1000 if budget else 200)
    chat = {"path": project.write("chat.jsonl", rows), **PAIR, "overlong": overlong}
    project.run(chat, project.write("web.jsonl", texts(300 if budget else 30)), **budget, **outputs(64))
    whole, first = expected_ids(f"{row['q']}\n{row['a']}" for row in rows), reference().encode("q")[0]
    for reader in READERS:
        longest = 65 if reader == "packed_parquet" else 64  # its last token takes no position
        fitting = {
            tuple(ids[:longest])
            for ids, row in zip(whole, rows, strict=True)
            if len(ids) <= longest or (overlong == "truncate" and len(row["q"]) < 100)
        }
        pieces = served(project, reader, 64)
        from_chat = [piece for piece in pieces if piece[0] == first]
        assert len(set(from_chat)) == len(from_chat) and set(from_chat) <= fitting, reader
        assert sum(map(len, from_chat)) / sum(map(len, pieces)) == pytest.approx(0.5, abs=0.01)
        assert sum(map(len, pieces)) == pytest.approx(20_000, rel=0.01) if budget else set(from_chat) == fitting


def test_stages_and_variants_make_up_for_their_cuts(project):
    chat = {"path": project.write("chat.jsonl", conversations(2000)), **PAIR, "overlong": "drop"}
    web, keys = project.write("web.jsonl", texts(400)), {"outputs": {"hf": {"seq_length": 64}}}
    project.run(chat, web, stages=[{"name": name, "target_tokens": 6000} for name in "ab"], **keys)
    stages = [pq.read_table(project.out / f"stages/{name}/hf").to_pylist() for name in "ab"]
    seen = [tuple(row["input_ids"]) for rows in stages for row in rows if row["source"] == "chat"]
    assert len(set(seen)) == len(seen) and sum(map(len, seen)) == pytest.approx(6000, rel=0.02)
    for variant in sweep_steps(project.blend(chat, web, target_tokens=6000, output_dir="sweep", **keys), 2).variants:
        seen = [piece for piece in served(project, "hf", 64, variant.output_dir) if piece[0] == seen[0][0]] or seen
        assert len(set(seen)) == len(seen)
        assert sum(map(len, seen)) == pytest.approx(6000 * variant.weights["chat"], abs=64)


def test_repeats_that_make_up_for_cuts_count_towards_max_epochs(project):
    chat = {"path": project.write("chat.jsonl", conversations(100)), **PAIR, "overlong": "drop", "max_epochs": 2}
    web, keys = project.write("web.jsonl", texts(300)), {"target_tokens": 10_000, **outputs(64)}
    assert "would be seen 3.33 times, over `max_epochs` of 2" in project.error(chat, web, **keys)
    assert "3.33 times" in tokenblend.plan(project.root / "blend.yaml").sources[0].error
    export = project.run(chat, web, over_max_epochs="redistribute", **keys).exports["hf"]
    assert export.sources[0].tokens == 3000 and export.tokens == pytest.approx(10_000, rel=0.01)


def test_weights_by_size_give_what_is_kept_once(project):
    chat = {"path": project.write("chat.jsonl", conversations(100)), **PAIR, "overlong": "drop", "weight": None}
    project.run(chat, {"path": project.write("web.jsonl", texts(30, words=9)), "weight": None}, **outputs(64))
    assert all(sorted(Counter(served(project, reader, 64)).values()) == [1] * 80 for reader in READERS)


def test_a_conversation_without_a_mask_is_not_split_either(project):
    turns = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "so " * 90}] for n in range(9)]
    chat = {"path": project.write("chat.jsonl", [{"text": own} for own in turns]), "loss_mask": False}
    source = project.source(chat, tokenizer=SMOL, overlong="truncate", **outputs(64))
    for reader in ("hf", "llmq", "load"):
        assert sorted(served(project, reader, 64)) == sorted(tuple(ids[:64]) for ids in ids_of(source))


def test_a_source_of_which_nothing_fits_stops_the_run_and_such_a_validation_set_does_not(project):
    short, long = (project.write(f"{n}.jsonl", [{"q": f"{n} " * n, "a": "so so"}]) for n in (9, 99))
    keys = {**PAIR, "overlong": "drop", "outputs": {"hf": {"seq_length": 64}}}
    assert "99: no document has a trainable token within the hf rows" in project.error(short, long, **keys)
    assert project.run(short, validation={"path": long}, **keys).exports["hf"].valid_sources[0].dropped == 1


def test_overlong_split_makes_sequences_of_whole_cached_documents(project):
    rows = [*texts(40, words=90), of_length(65), ""]
    data, keys = project.write("a.jsonl", rows), {"keep_empty": True, "outputs": ["megatron", "llmc", "hf"]}
    whole = project.source(data, **keys)
    source = project.source(data, max_document_tokens=64, overlong="split", **keys)
    expected = [in_pieces(ids, 64) if len(ids) > 1 else [(EOS,)] for ids in expected_ids(rows)]
    pieces = list(itertools.chain(*expected))
    assert list(map(tuple, ids_of(source))) == pieces and len(pieces) > 100
    assert (source.documents, source.tokens, source.truncated, source.chunks_tokenized) == (42, whole.tokens, 0, 0)
    assert source.train[0].rpartition("/")[2] != whole.train[0].rpartition("/")[2]
    assert not verify(str(project.out)).problems and inspect(source.train[0], 0, None)[0].documents == 42
    tokens = llmc_tokens(project.out / "current/llmc/blend_train_000001.bin")
    between = [tuple(ids) for is_end, ids in itertools.groupby(tokens, EOS.__eq__) if not is_end]
    assert sorted(between) == sorted(tuple(id for id in piece if id != EOS) for piece in pieces[:-1])
    assert sorted(served(project, "hf", 64)) == sorted(served(project, "load", 100)) == sorted(pieces[:-1])
    assert list(map(len, ids_of(project.source(data, max_document_tokens=32, overlong="split", **keys))))[-3] == 31


@pytest.mark.slow
def test_megatron_reads_a_split_text_as_one_document(project):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    data = project.write("a.jsonl", [of_length(150), of_length(9, "a")])
    dataset = IndexedDataset(project.source(data, max_document_tokens=64, overlong="split").train[0])
    assert (dataset.sequence_lengths.tolist(), dataset.document_indices.tolist()) == ([64, 64, 22, 9], [0, 3, 4])


def test_overlong_split_cannot_say_what_to_do_with_many_long_conversations(project):
    many, few = ({"path": project.write(f"{n}.jsonl", conversations(120, long_every=n)), **PAIR} for n in (2, 40))
    keys = {"max_document_tokens": 64, "overlong": "split"}
    assert "cuts 60 of 120 conversations" in project.error(many, **keys)
    source = project.source(few, **keys)
    assert len(ids_of(source)) == source.documents == 119 and max(map(len, ids_of(source))) == 64


@pytest.mark.parametrize("keys", [{}, {"max_document_tokens": 100, "overlong": "split"}], ids=["rows", "both"])
def test_trace_places_a_piece_in_its_document(project, keys):
    rows = texts(4, words=200)
    project.run(project.write("a.jsonl", rows), **keys, **outputs(64, pack=False))
    version, whole = Version.open(str(project.out)), expected_ids(rows)
    for row, piece in enumerate(served(project, "hf", 64)):
        [found] = trace_row(version, "hf/train-00000.parquet", row).samples[0].documents
        ids = whole[found.row - 1]
        assert (tuple(ids[found.start : found.stop]), found.tokens, found.document) == (piece, len(ids), found.row - 1)
    [found] = trace_tokens(version, "llmq/train-000.bin", range(66, 70)).samples[0].documents
    assert tuple(whole[found.row - 1][found.start : found.stop]) == served(project, "llmq", 64)[1][2:6]


@given(st.lists(st.integers(1, 24), min_size=1, max_size=80), st.sampled_from([1, 4]))
def test_packing_many_at_once_equals_packing_one_by_one(lengths, multiple):
    def positions(length):
        return -(-length // multiple) * multiple

    rooms, expected = [], []
    for length in sorted(lengths, reverse=True):
        fitting = [(room, row) for row, room in enumerate(rooms) if room >= positions(length)]
        expected.append(min(fitting)[1] if fitting else len(rooms))
        rooms += [24] * (not fitting)
        rooms[expected[-1]] -= positions(length)
    order, rows = best_fit(np.array(lengths), positions, 24)
    assert rows.tolist() == expected and [lengths[place] for place in order] == sorted(lengths, reverse=True)
