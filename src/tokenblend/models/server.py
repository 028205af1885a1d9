"""Asks a vLLM server, through its OpenAI-compatible API."""

import functools
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError, TransientError, is_transient
from tokenblend.fs.filesystems import with_retries
from tokenblend.fs.overlap import ahead
from tokenblend.fs.stopping import stoppable
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import Head, PinnedModel
from tokenblend.spec.models import API_KEY_VARIABLE
from tokenblend.store.predictions import Predictions

T = TypeVar("T")
REQUESTS_AT_ONCE = 16
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 1800  # a request may wait behind those of many workers
_NEGLIGIBLE_LOGPROB = -100.0
_UNSHAPED = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""A server takes its defaults from the model's generation config, and may report log-probs after them."""
PROBE_TEXTS = [
    "The harbour was quiet that morning, and the old keeper counted seven boats where there had been nine.",
    "def mean(values):\n    if not values:\n        return None\n    return sum(values) / len(values)",
    "Question: A train covers 180 km in 2.5 hours. How fast is it?\nAnswer: Let us think step by step.",
    "I'm sorry, but I can't help with that. Is there anything else? Merci beaucoup, et bonne journée.",
]
"""Other texts would make every server look as if it had new weights."""
_PROBE_TOLERANCE = 0.05
"""In nats a token. The same weights in bfloat16 answer a little differently in each batch."""


class _Logprob(msgspec.Struct, gc=False):
    logprob: float


class _Sampled(msgspec.Struct):
    top_logprobs: list[dict[str, float]]


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None]
    """Entry t is about token t, so the first is empty. Each has the likeliest tokens, and the true one."""
    logprobs: _Sampled | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Card(msgspec.Struct):
    id: str
    parent: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class _Classified(msgspec.Struct):
    probs: list[float]


class _Classification(msgspec.Struct):
    data: list[_Classified]


class _Detokenized(msgspec.Struct):
    prompt: str


@functools.cache
def _client() -> Any:
    import httpx

    return httpx.Client(timeout=httpx.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS))


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    retries: bool = True

    def request(self, path: str, body: dict[str, Any] | None, kind: type[T]) -> T:
        """POST a body for this model, or GET without one, and read the answer as `kind`."""
        send = functools.partial(self._send, path, body)
        try:
            answer = stoppable(lambda: with_retries(send, self.url) if self.retries else send(), lambda: None)
            return msgspec.json.decode(answer, type=kind)
        except msgspec.DecodeError as error:
            raise DataError(f"{self.url}{path} does not answer as vLLM does ({error}). Check `url`.") from None
        except Exception as error:
            if not is_transient(error):
                raise
            reason = str(error).rstrip(".") or type(error).__name__
            raise TransientError(f"The server at {self.url} does not answer: {reason}. Check that it runs.") from None

    def _send(self, path: str, body: dict[str, Any] | None) -> bytes:
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[ -~]*", key):  # the client's own refusal would quote it
            raise DataError(f"{API_KEY_VARIABLE} holds a character that cannot be sent. Set it again.")
        response = _client().request(
            "GET" if body is None else "POST",
            self.url + path,
            json=None if body is None else {"model": self.model, **body},
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )
        if response.is_success:
            return response.content
        status, said = (
            response.status_code,
            " ".join((response.text.replace(key, "***") if key else response.text).split()),
        )
        if status in (408, 429) or response.is_server_error:
            raise _Busy(f"status {status} {said[:300]}".strip(), response.headers)
        raise DataError(self._refusal(path, status, said))

    def _refusal(self, path: str, status: int, said: str) -> str:
        if status in (401, 403):
            return f"The server at {self.url} answers {status}. Set {API_KEY_VARIABLE} to its key, for all workers too."
        if most := re.search(r"logprobs of (\d+), which is greater than max allowed: (\d+)", said):
            return (
                f"The server at {self.url} gives at most {most[2]} log-probs a token. Start it with "
                f"`--max-logprobs {most[1]}`, or set `top_k: {most[2]}`."
            )
        is_too_long = re.search("maximum (context|model) length", said)
        fix = "Start it with a larger --max-model-len." if is_too_long else "Check `url`, and that it is vLLM's."
        return f"{self.url}{path} answers {status}: {said[:500]}\n{fix}"

    def context_tokens(self, head: Head) -> int | None:
        cards = {card.id: card for card in self.request("/v1/models", None, _Cards).data}
        if self.model not in cards:
            raise DataError(f"The server at {self.url} has no model `{self.model}`. It has: {', '.join(cards)}.")
        card = cards[self.model]
        length = cards.get(card.parent or "", card).max_model_len  # an adapter has its base's
        # A causal model needs room for the one token that it generates.
        return length - 1 if length and head == "causal" else length

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.request("/detokenize", {"tokens": list(ids)}, _Detokenized).prompt

    def classify(self, texts: list[str], **options: object) -> list[list[float]]:
        return [row.probs for row in self.request("/classify", {"input": texts, **options}, _Classification).data]

    def probe(self, head: Head) -> tuple[float, ...]:
        """Have the model read fixed texts. Other weights give other numbers."""
        if head == "classifier":
            return tuple(value for row in self.classify(PROBE_TEXTS, use_activation=False) for value in row)
        body = {"prompt": PROBE_TEXTS, "max_tokens": 1, "prompt_logprobs": 0}
        choices = self.request("/v1/completions", body, _Completion).choices
        rows = [row for choice in choices for row in choice.prompt_logprobs if row]
        return tuple(entry.logprob for row in rows for entry in row.values())

    def predict(self, context: NDArray[np.integer], top_k: int, vocabulary_size: int | None) -> Predictions:
        body = {"prompt": context.tolist(), "max_tokens": 1, "prompt_logprobs": top_k, "logprobs": top_k}
        body |= _UNSHAPED | {"return_tokens_as_token_ids": True}
        choice = self.request("/v1/completions", body, _Completion).choices[0]
        ids, logprobs = _as_arrays(choice)
        is_true = ids[:-1] == context[1:, None] if len(ids) == len(context) else None
        if is_true is None or not is_true.any(axis=1).all() or ((ids >= 0).sum(axis=1) < top_k).any():
            raise DataError(f"The server at {self.url} leaves out log-probs that it was asked for. Is it vLLM?")
        true_logprobs = np.append(logprobs[:-1][is_true], np.float32(0))
        # A distribution's likeliest token has at least the mean, and all together have at most 1.
        if top_k and not (logprobs.max(axis=1).min() > -16 and np.logaddexp.reduce(logprobs, axis=1).max() < 0.05):
            raise DataError(f"The server at {self.url} gives no log-probs. Start it without --logprobs-mode.")
        return Predictions(*_likeliest(ids, logprobs, top_k, vocabulary_size), true_logprobs)


class _Busy(TransientError):
    def __init__(self, message: str, headers: Any) -> None:
        super().__init__(message)
        self.headers = headers
        """They may say how long to wait."""


def _as_arrays(choice: _Choice) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Give a row for each token of the prompt. Rows differ in length, and are filled up with the id -1."""
    rows = list(filter(None, choice.prompt_logprobs[1:]))
    # What follows the prompt's last token comes with the token that was generated, as "token_id:N".
    for sampled in choice.logprobs.top_logprobs[:1] if choice.logprobs else []:
        named = {token.removeprefix("token_id:"): value for token, value in sampled.items()}
        rows.append({int(id): _Logprob(value) for id, value in named.items() if id.isdecimal()})
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    is_given = np.arange(counts.max(initial=0)) < counts[:, None]
    ids, logprobs = np.full(is_given.shape, -1, np.int32), np.full(is_given.shape, -np.inf, np.float32)
    ids[is_given] = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
    entries = itertools.chain.from_iterable(map(dict.values, rows))
    logprobs[is_given] = np.fromiter(map(operator.attrgetter("logprob"), entries), np.float32)
    return ids, logprobs


def _likeliest(
    ids: NDArray[np.int32], logprobs: NDArray[np.float32], top_k: int, vocabulary_size: int | None
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    if vocabulary_size:
        logprobs = np.where(ids < vocabulary_size, logprobs, -np.inf)
    order = np.argsort(-logprobs, axis=1, kind="stable")[:, :top_k]
    ids, logprobs = np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)
    # A server cannot leave out the ids that the student lacks. Their rare places go to others, with no mass.
    is_gap = np.isneginf(logprobs)
    for row in np.flatnonzero(is_gap.any(axis=1)):
        ids[row, is_gap[row]] = np.setdiff1d(np.arange(top_k), ids[row])[: is_gap[row].sum()]
        logprobs[row, is_gap[row]] = logprobs[row, ~is_gap[row]].min(initial=0) + _NEGLIGIBLE_LOGPROB
    return ids, logprobs


def are_same_weights(probe: Sequence[float], other: Sequence[float]) -> bool:
    return len(probe) == len(other) and bool(np.abs(np.subtract(probe, other)).mean() <= _PROBE_TOLERANCE)


def server_of(model: PinnedModel) -> Server:
    assert model.options.url
    return Server(model.options.url, model.name)


def check_weights(model: PinnedModel) -> None:
    """Call this after a server has answered, and before its answers are kept."""
    if not are_same_weights(server_of(model).probe(model.head), model.probe):
        raise DataError(
            f"The server at {model.options.url} has other weights as `{model.name}` than those that were pinned, so "
            "its answers are not kept. Serve the earlier ones, or run again, without --locked, to use these."
        )


def predict(
    model: PinnedModel, contexts: Iterable[NDArray[np.integer]], top_k: int
) -> Iterator[list[tuple[int, Predictions]]]:
    ask = functools.partial(server_of(model).predict, top_k=top_k, vocabulary_size=model.vocabulary_size)
    batch, tokens = [], 0
    with ahead(ask, contexts, REQUESTS_AT_ONCE) as answers:
        for number, predictions in enumerate(answers):
            batch.append((number, predictions))
            tokens += len(predictions.true_logprobs)
            if tokens >= LIMITS.gpu_batch_tokens:
                check_weights(model)
                yield batch
                batch, tokens = [], 0
    if batch:
        check_weights(model)
        yield batch
