"""The olmo_core export, through OLMo-core's own datasets and the printed lines."""

import gzip
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import EOS, GPT2, expected_ids, ids_of, loopback, reference, texts
from tokenblend.export.batches import Vocabulary

s3, only_loopback = loopback.s3, loopback.only_loopback

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}"
)
TEMPLATE += "assistant:\n{% endif %}"
CHATS = [
    [{"role": role, "content": text.strip()} for role, text in zip(("user", "assistant") * 2, turns, strict=True)]
    for turns in (texts(4, f"chat{n}", words=6) for n in range(60))
]


def chat_tokens(messages):
    """A conversation's ids, and whether each is trained on."""
    ids, mask = [], []
    for message in messages:
        head, [body] = reference(GPT2).encode(f"{message['role']}:\n"), expected_ids([message["content"]])
        ids, mask = ids + head + body, mask + [False] * len(head) + [message["role"] == "assistant"] * len(body)
    return ids, mask


def chats(project, **keys):
    return {"path": project.write("chats.jsonl", [{"text": one} for one in CHATS]), "chat_template": TEMPLATE, **keys}


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Run the printed lines, and build the datasets that they configure."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"TRITON_CACHE_DIR": str(tmp_path), "OLMO_DATA_PREP_USE_ARRAY_IF_LOCAL": "auto"}.items():
        monkeypatch.setenv(name, value)
    # Its worker processes take seconds to start, and do the same work as threads.
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", ThreadPoolExecutor)
    monkeypatch.setattr("olmo_core.data.numpy_dataset.run_worker_func", lambda work, *a, **k: work(*a, **k))

    def build(result):
        exec(result.trainer_arguments["olmo_core"], defined := {})
        built = [defined[name].build() for name in ("dataset_config", "eval_dataset_config") if name in defined]
        for dataset in built:
            dataset.prepare()
        return built

    return build


def items(dataset):
    return [dataset[number] for number in range(len(dataset))]


def packed_documents(dataset):
    """The ids and mask of each document, by the lengths that drive the attention mask. Padding is left out."""
    for item in items(dataset):
        bounds = itertools.pairwise([0, *item["doc_lens"].cumsum(0).tolist()])
        pieces = ((item["input_ids"][a:b].tolist(), item["label_mask"][a:b].tolist()) for a, b in bounds)
        yield from (piece for piece in pieces if piece != ([EOS], [False]))


def test_text_is_served_with_the_mix_and_validation_by_source(project, datasets):
    sources = [
        {"path": project.write(f"{tag}.jsonl", texts(count, tag)), "weight": weight, "name": name}
        for tag, count, weight, name in (("a", 700, 3, "web, en"), ("b", 60, 1, "b.npy"))
    ]
    keys = {"target_tokens": 30_000, "validation": {"documents": 10}, "trainer": {"seq_length": 48}}
    result = project.run(*sources, outputs={"olmo_core": {"shard_tokens": 12_000}}, **keys)
    train, valid = datasets(result)
    by_number = {"web_en": ids_of(result.sources[0]), "b.npy": ids_of(result.sources[1])}
    windows, seen = [], Counter()
    for path in train.paths:
        ids = []
        for line in gzip.decompress(Path(path.replace(".npy", ".csv.gz")).read_bytes()).decode().splitlines():
            start, end, _, source, place = line.split(",")
            document = by_number[source][int(place) - 1]
            assert (int(start), int(end)) == (len(ids), len(ids) + len(document))
            ids += document
            seen[tuple(document)] += 1
        windows += [ids[start : start + 48] for start in range(0, len(ids) - 47, 48)]
    assert len(train.paths) == 3 and [item["input_ids"].tolist() for item in items(train)] == windows
    assert "label_mask" not in train[0] and (train.eos_token_id, train.dtype) == (EOS, np.uint16)
    epochs = result.sources[1].epochs
    assert {seen[tuple(ids)] for ids in by_number["web_en"]} == {1}
    assert {seen[tuple(ids)] for ids in by_number["b.npy"]} == {int(epochs), int(epochs) + 1} and epochs > 2
    served = [(item["metadata"]["label"], item["input_ids"][item["label_mask"]].tolist()) for item in items(valid)]
    assert sorted(served) == sorted(
        (label, ids[:48])
        for label, source in zip(by_number, result.sources, strict=True)
        for ids in ids_of(source, "valid")
    )


@pytest.mark.parametrize("storage", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_conversations_whose_turns_end_in_eos_stay_whole_with_their_masks(project, datasets, request, storage):
    output_dir = "s3://bucket/out" if storage == "s3" and request.getfixturevalue("s3") else "it's [out]"
    keys = {"validation": {"documents": 5}, "trainer": {"seq_length": 256}, "store": str(project.store)}
    sources = chats(project, weight=None), {"path": project.write("a.jsonl", texts(40)), "weight": None}
    result = project.run(*sources, outputs={"olmo_core": {"shard_tokens": 2000}}, output_dir=output_dir, **keys)
    train, valid = datasets(result)
    held_out = []
    for item in items(valid):
        length = int(item["label_mask"].nonzero()[-1]) + 1
        held_out.append((item["input_ids"][:length].tolist(), item["label_mask"][:length].tolist()))
    expected = [*map(chat_tokens, CHATS), *((ids, [True] * len(ids)) for ids in expected_ids(texts(40)))]
    assert len(held_out) == 10 and sorted([*packed_documents(train), *held_out]) == sorted(expected)
    assert not result.warnings


def test_a_conversation_longer_than_a_sequence_loses_no_token(project, datasets):
    [train] = datasets(project.run(chats(project), outputs=["olmo_core"], trainer={"seq_length": 32}))
    trained = Counter(id for item in items(train) for id in item["input_ids"][item["label_mask"]].tolist())
    assert trained == Counter(id for chat in CHATS for id in itertools.compress(*chat_tokens(chat)))


def test_the_config_states_the_ids_type_and_the_token_that_ends_the_documents(project, datasets, monkeypatch):
    monkeypatch.setattr("tokenblend.export.job.Vocabulary", lambda _, *rest: Vocabulary(2**16 + 1, *rest))
    [train] = datasets(project.run(project.write("a.jsonl", ["one"]), outputs=["olmo_core"], eod_token="!"))
    assert (train.dtype, train.eos_token_id) == (np.uint32, *reference(GPT2).encode("!"))
    assert np.fromfile(*train.paths, train.dtype).tolist() == [*reference(GPT2).encode("one"), train.eos_token_id]
