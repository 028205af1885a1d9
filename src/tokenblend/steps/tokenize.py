"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

from collections.abc import Iterable

from tokenblend.errors import explaining
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.gone_files import current_inputs
from tokenblend.selection.recording import (
    TokenizedSource,
    follow_link,
    tokenize_source,
)
from tokenblend.selection.source import ResolvedSource, resolve_source
from tokenblend.store.records import EntryLink, read_record, write_record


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
