"""Tokenizing while Prefect starts. It leaves chunks and memos in the store, and decides and publishes nothing."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

from tokenblend.fs.local import exists
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import choose_documents
from tokenblend.selection.source import ResolvedSource
from tokenblend.selection.worker import preload_of
from tokenblend.steps.resolve import resolve
from tokenblend.steps.tokenize import find_tokenized

SOURCES_AT_ONCE = 16


def start_loading_engine(context: Context, blend: ResolvedBlend) -> None:
    """Have the workers load the engine, if a source is sure to need it. With a large vocabulary that takes seconds."""
    for one in (blend.sources[name] for name in context.wanted):
        if isinstance(one, ResolvedSource) and (preload := preload_of(one.recipe)) and not exists(one.chunks.url):
            context.workers.start_preload(preload)
            return


class Prefetch:
    """It starts at once. Call `finish` before the flow's first task, and however the run ends."""

    def __init__(self, context: Context, resolved: ResolvedBlend | None) -> None:
        self._context = context
        self._marker = tempfile.NamedTemporaryFile(prefix="tokenblend-prefetch-")  # noqa: SIM115
        self._threads = ThreadPoolExecutor(SOURCES_AT_ONCE, "tokenblend-prefetch")
        self._resolved = self._threads.submit(self._start, resolved)

    def finish(self) -> ResolvedBlend | None:
        """End the jobs at their next chunk, and wait for them. Gives the resolved blend, if resolving went well."""
        self._marker.close()
        failure = self._resolved.exception()
        self._threads.shutdown(cancel_futures=True)
        return None if failure else self._resolved.result()

    def _start(self, resolved: ResolvedBlend | None) -> ResolvedBlend:
        blend, settings = resolve(self._context, resolved), self._context.spec.blend
        if not (settings.scheduler or settings.cluster):  # their workers cannot see the marker
            for name in self._context.wanted:
                self._threads.submit(self._fetch, blend, name)
        return blend

    def _fetch(self, blend: ResolvedBlend, name: str) -> None:
        """Fetch a source's chunks. An error is left to the source's task, which will meet it too, and report it."""
        context, request = self._context, blend.request(name)
        if context.force or not find_tokenized(request):
            choose_documents(context, request, "nothing" if context.force else "index", while_exists=self._marker.name)
