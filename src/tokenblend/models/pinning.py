"""Pins a model by its weights. Once that is done, doing it again needs no torch, no weights and no server."""

import logging
import os
import time

import msgspec

from tokenblend.documents.tokenizer.pinning import PinnedTokenizer, pin_tokenizer
from tokenblend.errors import BlendFileError, DataError, TransientError
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import Head, PinnedModel, model_key
from tokenblend.models.server import Server, are_same_weights
from tokenblend.models.weights import cached_commit, folder_stamp, folder_weights, hub_weights
from tokenblend.spec.models import ModelOptions
from tokenblend.store.layout import Store
from tokenblend.store.records import read_record, write_record

_log = logging.getLogger("tokenblend")


class _Probe(msgspec.Struct, frozen=True):
    """The first answer that a store had from some weights. Later ones are only close to it."""

    time_ns: int
    values: tuple[float, ...]


class _Served(msgspec.Struct, frozen=True):
    probe: tuple[float, ...]
    context_tokens: int | None


def pin_model(
    name: str,
    options: ModelOptions,
    store: Store,
    head: Head = "causal",
    trust_remote_code: bool = False,
    vocabulary_size: int | None = None,
) -> PinnedModel:
    """Pin a folder, a Hub id (optionally id@revision) or, with `options.url`, the name that a server knows."""
    commit, stamp, tokenizer, probe = None, None, None, tuple[float, ...]()
    if options.url:
        name_key = key_of(name, options.revision, head)
        served = _ask_server(options.url, name, name_key, head, store)
        probe, weights_key, context_tokens = served.probe, key_of(name_key, served.probe), served.context_tokens
    else:
        if os.path.isabs(name):
            stamp = folder_stamp(name)
            weights = folder_weights(name, stamp, trust_remote_code, store)
            tokenizer = _own_tokenizer(name, store, trust_remote_code)
        else:
            name, _, revision = name.partition("@")
            revision = options.revision or revision
            tokenizer = _own_tokenizer(f"{name}@{revision}" if revision else name, store, trust_remote_code)
            commit = tokenizer.commit or cached_commit(name, revision or None)
            weights = hub_weights(name, commit, trust_remote_code, store)
        weights_key, context_tokens = weights.key, weights.context_tokens
    return PinnedModel(
        name=name,
        options=options,
        head=head,
        key=model_key(weights_key, options, head, vocabulary_size),
        trust_remote_code=trust_remote_code,
        vocabulary_size=vocabulary_size,
        context_tokens=context_tokens,
        commit=commit,
        stamp=stamp,
        probe=probe,
        tokenizer=tokenizer,
    )


def _own_tokenizer(name: str, store: Store, trust_remote_code: bool) -> PinnedTokenizer:
    try:
        return pin_tokenizer(name, store, trust_remote_code)
    except BlendFileError as error:
        reason = str(error).removeprefix("`tokenizer`: ").partition("\n")[0].rstrip(".")
        raise BlendFileError(
            f"A model is pinned with its own tokenizer: {reason}.\nGive a Hub id, or a folder in which both were "
            "saved. A gated model needs HF_TOKEN, and one with its own code `trust_remote_code: true`."
        ) from None


def _ask_server(url: str, name: str, name_key: str, head: Head, store: Store) -> _Served:
    """Find out which weights a server has. Without the server, take those that this name had last."""
    memo = store.memo("models", name_key, _Served)
    last = memo.read()
    server = Server(url, name, retries=last is None)
    try:
        context_tokens, values = server.context_tokens(head), server.probe(head)
    except (DataError, TransientError) as error:
        if last is None:
            raise
        _log.warning("%s Meanwhile, `%s` is taken to be what it was last.", error, name)
        return last
    served = _Served(_first_probe(values, name_key, store), context_tokens)
    if last and last.probe != served.probe:
        _log.warning("The server at %s now has other weights as `%s`. They have a cache of their own.", url, name)
    if served != last:
        memo.write(served)
    return served


def _first_probe(values: tuple[float, ...], name_key: str, store: Store) -> tuple[float, ...]:
    """Give the earliest stored probe of the same weights, since the key of their cache is made from that."""
    folder = store.probes(name_key)

    def find() -> _Probe | None:
        stored = (read_record(folder, file.name, _Probe) for file in folder.files() if file.name.endswith(".json"))
        same = [probe for probe in stored if probe and are_same_weights(probe.values, values)]
        return min(same, key=lambda probe: (probe.time_ns, probe.values), default=None)

    if found := find():
        return found.values
    own = _Probe(time.time_ns(), values)
    write_record(folder, f"{key_of(own.time_ns, values)}.json", own)
    time.sleep(LIMITS.lease_poll_seconds)  # ranks that start together must settle on the same
    return (find() or own).values
