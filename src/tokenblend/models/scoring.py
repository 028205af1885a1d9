"""Scores texts by a causal model's loss or by a classifier. Call `score` inside a job of `Context.workers_for`."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from tokenblend.documents.tokenizer.engines import TokenizerFiles, load_engine
from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import each
from tokenblend.hashing import key_of
from tokenblend.models import forward, server
from tokenblend.models.forward import Ids, Loaded
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.pinning import pin_model
from tokenblend.models.predict import predict
from tokenblend.spec.scores import Score
from tokenblend.store.layout import Store
from tokenblend.store.scores import Scores
from tokenblend.store.tokenizers import SAVED

T = TypeVar("T")
_VERSION = 1
_MOST_CHARS_A_TOKEN = 32


class _Tokens(msgspec.Struct):
    tokens: list[int]


class ScoringModel(msgspec.Struct, frozen=True):
    model: PinnedModel
    label: str | None
    max_tokens: int
    """With those that its tokenizer puts around a text."""

    @property
    def key(self) -> str:
        tokenizer = self.model.tokenizer and self.model.tokenizer.tokenizer
        tokens = [tokenizer.key, tokenizer.prefix_ids, tokenizer.suffix_ids] if tokenizer else None
        return key_of(_VERSION, self.model.key, tokens, self.label, self.max_tokens)

    @property
    def most_chars(self) -> int:
        """So much of a text holds all the tokens that are scored."""
        return self.max_tokens * _MOST_CHARS_A_TOKEN

    def score(self, texts: list[str]) -> Scores:
        scores = np.full(len(texts), np.nan)
        if self.model.head == "causal":
            found = self._losses(texts)
        else:
            found = self._classified_by_server(texts) if self.model.options.url else self._classified(texts)
        for number, score in found:
            if not np.isfinite(score):
                raise DataError(f"{self.model.name} gives a score that is not finite. Give it `dtype: float32`.")
            scores[number] = score
        return scores

    def _contexts(self, texts: list[str]) -> list[Ids]:
        pinned = self.model.tokenizer
        if pinned is None:
            return each(self._tokenized_by_server, texts, server.REQUESTS_AT_ONCE)
        tokenizer = pinned.tokenizer
        ids, offsets = load_engine(tokenizer.engine, TokenizerFiles.at(pinned.folder)).encode(texts, True)
        opening, ending = np.array(tokenizer.prefix_ids, np.int64), np.array(tokenizer.suffix_ids, np.int64)
        room = self.max_tokens - len(opening) - len(ending)
        return [np.concatenate([opening, body[:room], ending]) for body in np.split(ids, offsets[1:-1])]

    def _tokenized_by_server(self, text: str) -> Ids:
        tokens = server.server_of(self.model).request("/tokenize", {"prompt": text}, _Tokens).tokens
        return np.array(tokens[: self.max_tokens], np.int64)

    def _losses(self, texts: list[str]) -> Iterator[tuple[int, float]]:
        """Nothing predicts the first token, so a text of one token has no loss."""
        contexts = {number: context for number, context in enumerate(self._contexts(texts)) if len(context) > 1}
        is_alone = not self.model.options.url and _is_on_cpu(forward.load(self.model))
        for number, predictions in _run(functools.partial(predict, self.model, top_k=0), contexts, is_alone):
            yield number, -float(predictions.true_logprobs[:-1].mean(dtype=np.float64))

    def _classified(self, texts: list[str]) -> Iterator[tuple[int, float]]:
        loaded = forward.load(self.model)
        contexts = {number: context for number, context in enumerate(self._contexts(texts)) if len(context)}
        classify = functools.partial(self._classify, loaded, self._output_number(loaded.network.config))
        is_alone = _is_on_cpu(loaded) or loaded.network.config.pad_token_id is None
        return _run(lambda group: forward.in_batches(loaded, group, classify), contexts, is_alone)

    def _output_number(self, config: Any) -> int:
        labels = {str(number): number for number in config.id2label}
        labels |= {name: number for number, name in config.id2label.items()}
        if self.label is None and config.num_labels == 1:
            return 0
        if self.label not in labels:
            names = ", ".join(config.id2label.values())
            raise DataError(f"Set the score's `label` to one of those of {self.model.name}: {names}.")
        return int(labels[self.label])

    def _classify(self, loaded: Loaded, output: int, contexts: list[Ids]) -> list[float]:
        config = loaded.network.config
        ids, is_token = loaded.padded(contexts, config.pad_token_id or 0)
        values = loaded.network(input_ids=ids, attention_mask=is_token.long()).logits.cpu().double()
        if self.label is not None and config.problem_type != "regression":
            are_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
            values = values.sigmoid() if are_independent else values.softmax(-1)
        return list(values[:, output].tolist())

    def _classified_by_server(self, texts: list[str]) -> Iterator[tuple[int, float]]:
        filled = {number: text for number, text in enumerate(texts) if text}
        if not filled:
            return
        options = {"truncate_prompt_tokens": self.max_tokens, "truncation_side": "right"}
        rows = server.server_of(self.model).classify(
            [*filled.values()], use_activation=self.label is not None, **options
        )
        server.check_weights(self.model)
        outputs = len(rows[0])
        if outputs > 1 if self.label is None else int(self.label) >= outputs:
            raise DataError(f"Set the score's `label` to one of those of {self.model.name}: 0 to {outputs - 1}.")
        yield from zip(filled, (row[int(self.label or 0)] for row in rows), strict=True)


def _is_on_cpu(loaded: Loaded) -> bool:
    """There a batch saves little, and without one not even a score's last bit depends on the other documents."""
    return bool(loaded.network.device.type == "cpu")


def _run(
    in_batches: Callable[[list[Ids]], Iterable[list[tuple[int, T]]]], contexts: dict[int, Ids], is_alone: bool
) -> Iterator[tuple[int, T]]:
    groups = [[number] for number in contexts] if is_alone or not contexts else [list(contexts)]
    for numbers in groups:
        for batch in in_batches([contexts[number] for number in numbers]):
            yield from ((numbers[place], answer) for place, answer in batch)


def pin_scoring_model(score: Score, store: Store, trust_remote_code: bool) -> ScoringModel:
    model = pin_model(score.model, score, store, "causal" if score.loss else "classifier", trust_remote_code)
    limits = [score.max_tokens, model.context_tokens]
    if score.classifier and model.tokenizer:  # RoBERTa's config counts two positions that no token can have
        config = Folder(model.tokenizer.folder).read_if_there(f"{SAVED}/tokenizer_config.json")
        limits.append(json.loads(config or b"{}").get("model_max_length"))
    return ScoringModel(model, score.label, int(min(filter(None, limits))))
