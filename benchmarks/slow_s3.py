"""As much of S3 as a run needs, in memory on 127.0.0.1, behind a delay. moto's own CPU time would hide that delay."""

import asyncio
import contextlib
import itertools
import threading
import time
from typing import NamedTuple
from xml.sax.saxutils import escape

from aiohttp import web

_PAGE = 1000


class Call(NamedTuple):
    line: str
    began: float
    ended: float


class _Object(NamedTuple):
    content: bytes
    tag: str
    modified: time.struct_time


def longest_chain(calls):
    """Count the most requests of which each began after the one before had been answered."""
    count, free_at = 0, 0.0
    for call in sorted(calls, key=lambda call: call.ended):
        if call.began >= free_at:
            count, free_at = count + 1, call.ended
    return count


def _xml(root, body, status=200):
    return web.Response(text=f"<{root}>{body}</{root}>", status=status, content_type="application/xml")


class SlowS3:
    """It has one bucket, under any name."""

    def __init__(self):
        self.delay_seconds, self.calls, self.objects, self.url = 0.0, [], {}, ""
        self._uploads, self._numbers = {}, itertools.count()

    def put(self, key, content):
        self.objects[key] = _Object(content, f'"{next(self._numbers):032x}"', time.gmtime())

    @contextlib.contextmanager
    def serving(self):
        loop, app = asyncio.new_event_loop(), web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self._serve)
        runner = web.AppRunner(app, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _serve(self, request):
        began, body = time.perf_counter(), await request.read()
        await asyncio.sleep(self.delay_seconds)
        response = self._answer(request, request.path[1:].partition("/")[2], body)
        self.calls.append(Call(f"{request.method} {request.path_qs}", began, time.perf_counter()))
        return response

    def _answer(self, request, key, body):
        if "uploads" in request.query or "uploadId" in request.query:
            return self._upload(request, key, body)
        if not key:
            return self._list(request.query) if request.method == "GET" else web.Response()
        if request.method == "PUT":
            self.put(key, body)
            return web.Response(headers={"ETag": self.objects[key].tag})
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return web.Response(status=204)
        if (found := self.objects.get(key)) is None:
            return _xml("Error", "<Code>NoSuchKey</Code><Message>No such key</Message>", 404)
        headers = {"ETag": found.tag, "Last-Modified": time.strftime("%a, %d %b %Y %H:%M:%S GMT", found.modified)}
        status = 206 if "Range" in request.headers else 200
        return web.Response(body=found.content[request.http_range], status=status, headers=headers)

    def _upload(self, request, key, body):
        if "uploads" in request.query:
            self._uploads[upload := str(next(self._numbers))] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if request.method == "PUT":
            self._uploads[request.query["uploadId"]][int(request.query["partNumber"])] = body
            return web.Response(headers={"ETag": '"part"'})
        parts = self._uploads.pop(request.query["uploadId"])
        if request.method == "POST":
            self.put(key, b"".join(parts[number] for number in sorted(parts)))
        return _xml("CompleteMultipartUploadResult", "")

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            name, slash, _ = key[len(prefix) :].partition("/")
            if slash and query.get("delimiter"):
                entries[name + slash] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                continue
            content, tag, modified = self.objects[key]
            entries[key] = (
                f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{tag}</ETag>"
                f"<LastModified>{time.strftime('%Y-%m-%dT%H:%M:%SZ', modified)}</LastModified></Contents>"
            )
        start = int(query.get("continuation-token", 0))
        end = start + int(query.get("max-keys", _PAGE))
        more = f"<NextContinuationToken>{end}</NextContinuationToken>" if end < len(entries) else ""
        page = "".join(list(entries.values())[start:end])
        return _xml("ListBucketResult", f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>{more}{page}")
