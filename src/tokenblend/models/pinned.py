"""A model as the driver sends it to the workers."""

from typing import Literal

import msgspec

from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.hashing import key_of
from tokenblend.spec.models import ModelOptions

Head = Literal["causal", "classifier"]


class PinnedModel(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """A Hub id, a folder, or the name that a server knows."""
    options: ModelOptions
    head: Head
    key: str
    """See `model_key`."""
    trust_remote_code: bool = False
    vocabulary_size: int | None = None
    """Only ids below it count as likeliest. An output layer may be padded, or have tokens that the student lacks."""
    context_tokens: int | None = None
    """The most that it reads at once, if it says."""
    commit: str | None = None
    """Of a model on the Hub."""
    stamp: str | None = None
    """Of a folder's files when they were hashed."""
    probe: tuple[float, ...] = ()
    """What a server answered to fixed texts. It stands for the weights, which cannot be hashed."""
    tokenizer: PinnedTokenizer | None = None
    """Its own. A server keeps that to itself."""


def model_key(weights_key: str, options: ModelOptions, head: Head, vocabulary_size: int | None) -> str:
    """Hash all that moves a model's output, other than in its last bits: so neither the device nor the address."""
    return key_of(weights_key, options.dtype, head, vocabulary_size)
