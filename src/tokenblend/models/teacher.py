"""Pins a blend's teacher, and refuses one that does not fit the blend's tokens or rows."""

import functools
import json
import os

import msgspec
import numpy as np

from tokenblend.documents.tokenizer.engines import TokenizerFiles, Transformers, backend_parts
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.errors import BlendFileError
from tokenblend.hashing import key_of
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.pinning import pin_model
from tokenblend.models.server import PROBE_TEXTS, Server, check_weights, server_of
from tokenblend.spec.model import Blend
from tokenblend.spec.models import Teacher
from tokenblend.store.layout import Store
from tokenblend.store.manifest import TeacherRecord
from tokenblend.store.tokenizers import BACKEND

_DECODED_AT_ONCE = 4096


class _Fits(msgspec.Struct):
    """Notes that a server's weights have passed the checks, so that a run with nothing to compute needs no server."""


def pin_teacher(blend: Blend, tokenizer: PinnedTokenizer, store: Store) -> PinnedModel | None:
    teacher, seq_length, size = blend.teacher, blend.trainer.seq_length, _vocabulary_size(tokenizer)
    if teacher is None or seq_length is None:
        return None
    if teacher.top_k > size:
        raise BlendFileError(f"`teacher`: `top_k` is more than the tokenizer's {size:,} tokens. Lower it.")
    model = pin_model(teacher.model, teacher, store, "causal", blend.trust_remote_code, size)
    if model.context_tokens and model.context_tokens < seq_length:
        other = f"start the server with `--max-model-len {seq_length + 1}`" if teacher.url else "choose another teacher"
        raise BlendFileError(
            f"`teacher`: {model.name} reads at most {model.context_tokens:,} tokens, and the student's rows have "
            f"{seq_length:,}. Set `trainer: {{seq_length: {model.context_tokens}}}`, or {other}."
        )
    if model.tokenizer:
        _check_vocabulary(tokenizer, model.tokenizer, model.name)
    else:
        memo = store.memo("models", key_of(model.key, tokenizer.tokenizer.key, teacher.top_k), _Fits)
        memo.read_or_make(lambda: _check_server(model, tokenizer, teacher.top_k))
    return model


def restore_teacher(
    recorded: TeacherRecord, blend: Blend, today: Teacher | None, tokenizer: PinnedTokenizer
) -> PinnedModel:
    """Give the teacher of a version. Its weights are looked for, and compared, only if something is to be computed.

    `today` may say where they are now, and where to run them.
    """
    assert blend.teacher
    teacher, commit = blend.teacher.model_copy(update={"model": recorded.model}), recorded.commit
    if today and bool(today.url) == bool(teacher.url):
        teacher = teacher.model_copy(update={"url": today.url, "device": today.device})
        if os.path.isabs(today.model) and not today.url:
            teacher, commit = teacher.model_copy(update={"model": today.model}), None
    return PinnedModel(
        name=teacher.model,
        options=teacher,
        head="causal",
        key=recorded.key,
        trust_remote_code=blend.trust_remote_code,
        vocabulary_size=_vocabulary_size(tokenizer),
        commit=commit,
        probe=recorded.probe,
    )


def _vocabulary_size(tokenizer: PinnedTokenizer) -> int:
    return tokenizer.tokenizer.highest_id + 1


def _check_vocabulary(ours: PinnedTokenizer, theirs: PinnedTokenizer, teacher: str) -> None:
    """Every id of the blend must be the same token to the teacher, which may have more."""
    mine, other = ours.tokenizer, theirs.tokenizer
    if mine.vocabulary_key == other.vocabulary_key and mine.added_tokens.items() <= other.added_tokens.items():
        return
    if BACKEND not in mine.files or BACKEND not in other.files:
        raise _other_vocabulary(teacher, ours, "")
    our_tokens, their_tokens = _tokens_by_id(ours), _tokens_by_id(theirs)
    id = min((id for id, _ in our_tokens.items() - their_tokens.items()), default=None)
    if id is not None:
        theirs_is = repr(their_tokens[id]) if id in their_tokens else "unknown"
        raise _other_vocabulary(teacher, ours, f": id {id} is {our_tokens[id]!r}, and {theirs_is} to the teacher")


def _tokens_by_id(tokenizer: PinnedTokenizer) -> dict[int, str]:
    vocabulary = json.loads(bytes(backend_parts(TokenizerFiles.at(tokenizer.folder))["model"]))["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists each token with its score
        vocabulary = {token: id for id, (token, _) in enumerate(vocabulary)}
    return {id: token for token, id in [*vocabulary.items(), *tokenizer.tokenizer.added_tokens.items()]}


def _check_server(model: PinnedModel, tokenizer: PinnedTokenizer, top_k: int) -> _Fits:
    server = server_of(model)
    if BACKEND in tokenizer.tokenizer.files:
        _check_served_vocabulary(server, tokenizer)
    else:  # a tokenizer in Python, whose tokens cannot be listed
        engine = Transformers(TokenizerFiles.at(tokenizer.folder), model.trust_remote_code)
        text = "".join([*PROBE_TEXTS, *tokenizer.tokenizer.added_tokens])
        if "".join(server.detokenize(engine.encode([text], True)[0].tolist()).split()) != "".join(text.split()):
            raise _other_vocabulary(model.name, tokenizer, "")
    server.predict(np.arange(2), top_k, model.vocabulary_size)  # so that --max-logprobs is met before any work
    check_weights(model)
    return _Fits()


def _check_served_vocabulary(server: Server, tokenizer: PinnedTokenizer) -> None:
    """Have the server decode every id of the blend."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer(TokenizerFiles.at(tokenizer.folder).backend)
    decode = functools.partial(backend.decode, skip_special_tokens=False)

    def differs(ids: range) -> bool:
        # Tokenizers differ in the spaces that they tidy away.
        return "".join(server.detokenize(ids).split()) != "".join(decode(list(ids)).split())

    every = range(_vocabulary_size(tokenizer))
    blocks = (every[start : start + _DECODED_AT_ONCE] for start in every[::_DECODED_AT_ONCE])
    if ids := next(filter(differs, blocks), None):
        while len(ids) > 1:
            first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            ids = first if differs(first) else second
        where = f": id {ids[0]} is {decode(list(ids))!r}, and {server.detokenize(ids)!r} to the teacher"
        raise _other_vocabulary(server.model, tokenizer, where)


def _other_vocabulary(teacher: str, tokenizer: PinnedTokenizer, where: str) -> BlendFileError:
    return BlendFileError(
        f"`teacher`: {teacher} has another vocabulary than the tokenizer {tokenizer.name}{where}. Set `tokenizer` to "
        "the teacher's, or choose a teacher with the student's."
    )
