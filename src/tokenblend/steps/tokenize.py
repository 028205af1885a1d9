"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.gone_files import current_inputs
from tokenblend.selection.recording import TokenizedSource, follow_link, tokenize_source
from tokenblend.selection.source import resolve_source
from tokenblend.steps.step import SourceStep
from tokenblend.store.memos import Memo
from tokenblend.store.records import EntryLink


@dataclass(frozen=True)
class Tokenize(SourceStep[TokenizedSource]):
    task = "tokenize"
    blend: ResolvedBlend
    lists_anew: bool = False

    @cached_property
    def request(self) -> SourceRequest:
        if not self.lists_anew:
            return self.blend.request(self.name)
        context, spec = self.context, self.context.spec
        source = resolve_source(context, spec.sources[self.name], self.blend.pinned)
        if not context.locked and (current := current_inputs(spec)):
            current.check(source)
        return self.blend.request(self.name, source)

    def key(self) -> str:
        return self.request.key()

    @property
    def _memo(self) -> Memo[EntryLink]:
        return self.context.store.memo("selections", self.key(), EntryLink)

    def find(self) -> TokenizedSource | None:
        link = self._memo.read()
        return follow_link(self.request, link) if link else None

    def make(self) -> TokenizedSource:
        tokenized = tokenize_source(self.context, self.request, self.is_forced)
        self._memo.write(tokenized.link)
        return tokenized

    def for_retry(self) -> Self:
        return replace(self, lists_anew=True)  # the files may have changed

    def show_done(self, output: TokenizedSource) -> None:
        self.context.progress[self.name].finish("tokenized", output.record.counts.tokens)
