"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

from collections.abc import Iterable

import msgspec

from tokenblend.errors import explaining
from tokenblend.selection.consumed import place_picks
from tokenblend.selection.jobs import Trust
from tokenblend.selection.origins import record_origins
from tokenblend.steps.choosing import Avoided, SourceRequest, choose_documents
from tokenblend.steps.context import Context
from tokenblend.steps.gone_files import current_inputs
from tokenblend.steps.recording import consumed_inputs, describe_selection
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.store.layout import MANIFEST
from tokenblend.store.options import chat_key, text_key
from tokenblend.store.origins import Origins, read_origins
from tokenblend.store.records import EntryLink, Tokenized, read_record, write_record
from tokenblend.store.selections import has_selection, write_selection


class OtherSources(msgspec.Struct, frozen=True):
    """The selections that a source must stay clear of."""

    validation: list[Origins]
    earlier: list[Origins]
    """Those of the sources before it: all under `dedup`, and otherwise those that share their input with another."""


class TokenizedSource(msgspec.Struct, frozen=True):
    request: SourceRequest
    record: Tokenized
    origins: Origins
    cached: bool
    alone: "TokenizedSource | None" = None
    others: OtherSources | None = None
    """If the select step chose again: what the source had chosen alone, and what it then had to avoid."""

    @property
    def resolved(self) -> ResolvedSource:
        return self.request.resolved

    @property
    def entries(self) -> list[str]:
        """The entries of the store that making this again without work needs."""
        own = [self.record.name, self.origins.name]
        return own + (self.alone.entries if self.alone else [])

    @property
    def link(self) -> EntryLink:
        return EntryLink(self.record.name, self.origins.name)


@explaining()
def tokenize(context: Context, blend: ResolvedBlend, name: str, is_retry: bool = False) -> TokenizedSource:
    context.raise_if_stopped()
    with context.progress[name].noting_failure():
        if is_retry:  # the files may have changed
            resolved = resolve_source(
                context.spec.sources[name], context.spec, blend.pinned, context.store, context.locked
            )
            if not context.locked and (current := current_inputs(context.spec)):
                current.check(resolved)
        else:
            resolved = blend.source(name)
        request = blend.request(name, resolved)
        if context.force or not (tokenized := find_tokenized(request)):
            tokenized = tokenize_source(context, request, "nothing" if context.force else "index")
            write_record(context.store.memos("selections"), request.key(), tokenized.link)
    context.progress[name].finish("tokenized", tokenized.record.counts.tokens)
    return tokenized


def find_tokenized(request: SourceRequest) -> TokenizedSource | None:
    """Find the output of an earlier run on these very files, without opening one."""
    link = read_record(request.resolved.store.memos("selections"), request.key(), EntryLink)
    return follow_link(request, link) if link else None


def find_all_tokenized(blend: ResolvedBlend, names: Iterable[str]) -> dict[str, TokenizedSource]:
    """Find those of the named sources that earlier runs have tokenized."""
    listed = (name for name in names if isinstance(blend.sources[name], ResolvedSource))
    found = {name: find_tokenized(blend.request(name)) for name in listed}
    return {name: tokenized for name, tokenized in found.items() if tokenized}


def follow_link(request: SourceRequest, link: EntryLink) -> TokenizedSource | None:
    root = request.resolved.store.root
    record = read_record(root / link.name, MANIFEST, Tokenized)
    origins = read_origins(root, link.origins) if link.origins else None
    return TokenizedSource(request, record, origins, cached=True) if record and origins else None


def tokenize_source(
    context: Context, request: SourceRequest, trust: Trust, avoided: Avoided | None = None
) -> TokenizedSource:
    """Choose the documents anew, and record the choice unless the store has it already."""
    resolved, store = request.resolved, context.store
    train, valid = choose_documents(context, request, trust, avoided)
    record, selection = describe_selection(request, train, valid)
    folder = store.root / record.name
    existed = read_record(folder, MANIFEST, Tokenized) == record and has_selection(store.root, record)
    if not existed:
        write_selection(folder, selection)
        write_record(folder, MANIFEST, record)
    options_keys = [] if resolved.recipe.shard_format else [text_key(resolved.recipe), chat_key(resolved.recipe)]
    picks = place_picks(consumed_inputs(resolved, train, valid))
    origins = record_origins(
        store, context.workers, resolved.chunks, record.tokens_key, options_keys, picks, trust != "index"
    )
    cached = existed and not context.progress[resolved.source.name].chunks.tokenized
    return TokenizedSource(request, record, origins, cached)
