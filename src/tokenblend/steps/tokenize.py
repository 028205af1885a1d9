"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

from collections.abc import Iterable

import msgspec

from tokenblend.errors import explaining
from tokenblend.selection.consumed import place_picks
from tokenblend.selection.jobs import Trust
from tokenblend.selection.origins import record_origins
from tokenblend.sources.segments import CHUNK_BYTES
from tokenblend.steps.choosing import Avoided, SourceRequest, choose_documents
from tokenblend.steps.context import Context
from tokenblend.steps.recording import consumed_inputs, describe_selection
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.store.chunks import chunk_name
from tokenblend.store.layout import MANIFEST
from tokenblend.store.options import chat_key, first_reading_key, text_key
from tokenblend.store.origins import Origins, read_origins
from tokenblend.store.records import EntryLink, Tokenized, read_record, write_record
from tokenblend.store.selections import has_selection, read_selection, write_selection


class OtherSources(msgspec.Struct, frozen=True):
    """The selections that a source must stay clear of."""

    validation: list[Origins]
    earlier: list[Origins]
    """Under `dedup`: those of the sources before it."""


class TokenizedSource(msgspec.Struct, frozen=True):
    request: SourceRequest
    record: Tokenized
    origins: Origins | None
    """None only for a selection of the first release whose chunks are gone."""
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
        own = [self.record.name, *([self.origins.name] if self.origins else [])]
        return own + (self.alone.entries if self.alone else [])

    @property
    def link(self) -> EntryLink:
        return EntryLink(self.record.name, self.origins.name if self.origins else None)


@explaining()
def tokenize(context: Context, blend: ResolvedBlend, name: str, is_retry: bool = False) -> TokenizedSource:
    context.raise_if_stopped()
    with context.progress[name].noting_failure():
        if is_retry:  # the files may have changed
            resolved = resolve_source(
                context.spec.sources[name], context.spec, blend.pinned, context.store, context.locked
            )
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
    return (follow_link(request, link) if link and link.origins else None) or _first_releases_without_chunks(request)


def find_all_tokenized(blend: ResolvedBlend, names: Iterable[str]) -> dict[str, TokenizedSource]:
    """Find those of the named sources that earlier runs have tokenized."""
    listed = (name for name in names if isinstance(blend.sources[name], ResolvedSource))
    found = {name: find_tokenized(blend.request(name)) for name in listed}
    return {name: tokenized for name, tokenized in found.items() if tokenized}


def follow_link(request: SourceRequest, link: EntryLink) -> TokenizedSource | None:
    root = request.resolved.store.root
    record = read_record(root / link.name, MANIFEST, Tokenized)
    origins = read_origins(root, link.origins) if link.origins else None
    return TokenizedSource(request, record, origins, cached=True) if record and (origins or not link.origins) else None


def _first_releases_without_chunks(request: SourceRequest) -> TokenizedSource | None:
    """Find a selection of the first release whose chunks `gc` has dropped: renewing it would tokenize it all again."""
    resolved, store = request.resolved, request.resolved.store
    if request.rules.key is not None or request.earlier:
        return None
    reading_key = first_reading_key(resolved.recipe, resolved.reading, CHUNK_BYTES)
    engines = dict.fromkeys([resolved.recipe.engine, "tokenizers"])  # that release had fewer fast engines
    links = (read_record(store.memos("selections"), request.key(reading_key, one), EntryLink) for one in engines)
    link = next(filter(None, links), None)
    if link is None or (found := follow_link(request, link)) is None or found.record.has_chat:
        return None
    selection = read_selection(store.root, found.record)
    is_gone = selection and resolved.chunks.size_bytes(chunk_name(next(iter(selection.consumed)))) is None
    return found if is_gone else None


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
