"""Scores by a causal model's loss and by a classifier, against the models' own forward passes."""

import contextlib
import functools

import pytest

from support import GPT2, SMOL, locked_steps, reference, texts, texts_of
from support import models as tiny
from tokenblend import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.models.scoring import pin_scoring_model
from tokenblend.spec.scores import Score
from tokenblend.store.layout import Store
from tokenblend.tools.inspect import inspect

models, vllm = tiny.models, tiny.vllm
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DOCUMENTS = texts(12, words=15)


def direct_loss(name, text, most_tokens=1024):
    import torch

    ids = torch.tensor([reference(name).encode(text)[:most_tokens]])
    with torch.no_grad():
        return float(tiny.network_of(name)(ids, labels=ids).loss)


@functools.cache
def _classifier(name):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(name)


def direct_logits(name, text, most_tokens=512):
    import torch

    encoded = reference(name)(text, truncation=True, max_length=most_tokens, return_tensors="pt")
    with torch.no_grad():
        return _classifier(name)(input_ids=encoded.input_ids).logits[0]


def scored(project, documents, **score):
    project.tokenizers.seed(project.store)
    return pin_scoring_model(Score(**score), Store(Folder(str(project.store))), False).score(documents).tolist()


def test_difference_sampling_and_nothing_is_scored_twice(project, models):
    big, small = models.folder(GPT2), models.folder(SMOL)
    keys = {"scores": {"big": {"loss": big}, "small": {"loss": small, "max_tokens": 16}}}
    gain = {text: direct_loss(small, text, 16) - direct_loss(big, text) for text in DOCUMENTS}
    ranked, by = sorted(DOCUMENTS, key=gain.get), "scores.small - scores.big"
    source = project.source(project.write("a.jsonl", DOCUMENTS), keep_best={"by": by, "share": 0.5}, **keys)
    assert (set(texts_of(source)), source.documents_scored, source.dropped) == (set(ranked[6:]), 12, {"not_best": 6})
    examples = inspect(str(project.out), 1, None)[0].scores[-1].examples
    assert [example.score for example in examples] == pytest.approx(
        [gain[example.text] for example in examples], abs=1e-4
    )

    moved = project.write("b.jsonl", [{"text": text, "other": 1} for text in [*DOCUMENTS[::-1], "x"]])
    source = project.source(moved, keep_best={"by": by, "share": 0.25}, tokenizer=SMOL, **keys)
    assert (set(texts_of(source, name=SMOL)), source.documents_scored) == (set(ranked[9:]), 1)  # one token has no loss


def test_on_a_cpu_not_a_bit_of_a_score_depends_on_its_neighbours(project, models):
    together = scored(project, DOCUMENTS, loss=models.folder())
    assert together[3:5] == scored(project, DOCUMENTS[3:5], loss=models.folder())


def test_a_conversation_is_scored_by_what_it_says(project, models):
    messages = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]
    data = project.write("a.jsonl", [{"text": messages}])
    project.run(data, tokenizer=SMOL, scores={"loss": {"loss": models.folder()}}, where="scores.loss > 0")
    [score] = inspect(str(project.out), 1, None)[0].scores
    assert score.percentiles[0] == pytest.approx(direct_loss(models.folder(), "Two and two?\nFour."), abs=1e-4)


def test_locked_refuses_other_weights(project, models):
    folder = models.save(tiny.tiny_network(), project.root / "model")
    project.run(project.write("a.jsonl", DOCUMENTS[:2]), scores={"a": {"loss": "./model"}}, where="scores.a > 0")
    assert locked_steps(project.out).sources[0].status == "cached"
    tiny.tiny_network(seed=1).save_pretrained(folder)
    with pytest.raises(BlendFileError, match=r"`scores.a`: .*model is not the model that made the version"):
        locked_steps(project.out)


def test_a_loss_from_a_server(project, vllm):
    found = scored(project, DOCUMENTS[:3], loss=vllm.NAME, url=vllm.url, max_tokens=10)
    assert found == pytest.approx([direct_loss(vllm.folder, text, 10) for text in DOCUMENTS[:3]], abs=1e-4)


class Classifying(tiny.Vllm):
    """Answers as vLLM 0.36 does, by its entrypoints/pooling/classify/ and pooler/activations.py."""

    def __init__(self, causal, classifier):
        self.classifier = classifier
        super().__init__(causal)

    def routes(self):
        return {"/classify": self._classify}

    def _classify(self, body):
        rows = [direct_logits(self.classifier, text, body.get("truncate_prompt_tokens", 512)) for text in body["input"]]
        if body.get("use_activation", True):
            rows = [row.sigmoid() if len(row) == 1 else row.softmax(-1) for row in rows]
        return {"data": [{"index": number, "probs": row.tolist()} for number, row in enumerate(rows)]}


@pytest.mark.parametrize("labels", [["value"], ["bad", "fair", "good"]])
def test_a_classifier_gives_its_one_output_or_a_labels_probability(project, models, labels):
    from transformers import AutoModelForSequenceClassification

    config = tiny.tiny_network(id2label=dict(enumerate(labels))).config
    folder = models.save(AutoModelForSequenceClassification.from_config(config), project.root / "classifier")
    logits = [direct_logits(folder, text, 10) for text in DOCUMENTS[:3]]
    expected = pytest.approx([float(row.softmax(-1)[2] if len(row) > 1 else row) for row in logits], abs=1e-5)
    name, number = ("good", 2) if len(labels) > 1 else (None, None)
    assert scored(project, DOCUMENTS[:3], classifier=folder, label=name, max_tokens=10) == expected
    with contextlib.closing(Classifying(models.folder(), folder)) as server:
        options = {"classifier": server.NAME, "url": server.url, "max_tokens": 10}
        assert scored(project, DOCUMENTS[:3], label=number, **options) == expected
    scores = {"a": {"classifier": folder, "label": "god"}}
    assert ", ".join(labels) in project.error(project.write("a.jsonl", DOCUMENTS), scores=scores, where="scores.a > 0")


@pytest.mark.slow
def test_real_models(project):
    documents = ["A warm, funny and moving film.", "It was dull, and far too long.\n\nnaïve 中文"]
    for name in (GPT2, "distilbert/distilgpt2"):
        expected = [direct_loss(name, text) for text in documents]
        assert scored(project, documents, loss=name) == pytest.approx(expected, abs=1e-5)
    documents.append("Good enough. " * 170 + "Awful. " * 500)  # it reads 512 tokens
    expected = [float(direct_logits(SST2, text).softmax(-1)[1]) for text in documents]
    assert scored(project, documents, classifier=SST2, label="POSITIVE") == pytest.approx(expected, abs=1e-6)
