"""Servers on 127.0.0.1 that stand in for S3 and a web server, count what they send, and fail on request.

A test module imports the fixtures that it uses. The Hub is in `loopback_hub`.
"""

import contextlib
import functools
import hashlib
import io
import logging
import re
import socket
import threading
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support import GPT2, SMOL, jsonl
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS

CUT = "cut"
"""The fault that sends half of the answer and hangs up."""
LOST = "lost"
"""The fault that does what was asked and then answers 500."""
ALWAYS = 10**9


@dataclass
class Call:
    line: str
    """Such as `GET /path?query`."""
    authorization: str | None
    sent_bytes: int = 0


@dataclass
class Fault:
    pattern: str
    kind: int | str
    times: int
    headers: dict[str, str]


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.calls, self.faults, self._lock = [], [], threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()

    def close(self):
        self._server.shutdown()
        self._thread.join()

    def answer(self, request):
        raise NotImplementedError

    def fail(self, pattern, kind, times=1, headers=None):
        """Answer the next requests whose line matches with a status, CUT or LOST. The fault's `times` counts down."""
        self.faults.append(fault := Fault(pattern, kind, times, headers or {}))
        return fault

    def matching(self, pattern):
        return [call for call in self.calls if re.search(pattern, call.line)]

    def sent_bytes(self, pattern=""):
        return sum(call.sent_bytes for call in self.matching(pattern))

    def _serve(self, environ, start_response):
        request = Request(environ)
        call = Call(f"{request.method} {request.full_path.removesuffix('?')}", request.headers.get("Authorization"))
        with self._lock:
            self.calls.append(call)
            if fault := next((one for one in self.faults if one.times and re.search(one.pattern, call.line)), None):
                fault.times -= 1
        if fault and isinstance(fault.kind, int):
            request.get_data()
            response = Response("", fault.kind, fault.headers)
        else:
            response = self.answer(request)
        if fault and fault.kind == LOST:
            response = Response("", 500)
        body = b"" if request.method == "HEAD" else response.get_data()
        call.sent_bytes = len(body)
        start_response(response.status, response.headers.to_wsgi_list())
        return [body[: len(body) // 2] if fault and fault.kind == CUT else body]


@functools.lru_cache(maxsize=256)
def sha256(content):
    return hashlib.sha256(content).hexdigest()


def file_response(request, content, headers=(), ranges=True):
    headers = {"ETag": f'"{sha256(content)}"', **dict(headers)}
    if not (ranges and request.range):
        return Response(content, 200, headers)
    start, end = request.range.range_for_length(len(content))
    return Response(content[start:end], 206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(content)}"})


class Web(Server):
    """`files` maps a path, with its query if that matters, to bytes."""

    def __init__(self):
        self.files, self.ranges, self.headers = {}, True, {}
        super().__init__()

    def answer(self, request):
        content = self.files.get(request.full_path, self.files.get(request.path))
        return Response("", 404) if content is None else file_response(request, content, self.headers, self.ranges)


class Gate:
    def __init__(self, count):
        self._barrier, self.was_full = threading.Barrier(count, self._open, timeout=20), False

    def _open(self):
        self.was_full = True

    def enter(self):
        with contextlib.suppress(threading.BrokenBarrierError):
            if not self.was_full:
                self._barrier.wait()
        self._barrier.abort()


class S3(Server):
    """moto, with R2's rule for parts. Tests look at it through `client`, which no fault or count applies to."""

    def __init__(self, counted=True):
        from moto.server import create_backend_app

        self._moto, self._part_sizes, self._gates = create_backend_app("s3"), {}, []
        super().__init__()
        if counted:
            import boto3

            self._back_door = S3(counted=False)
            self.client = boto3.client("s3", endpoint_url=self._back_door.url)

    def answer(self, request):
        for pattern, gate in self._gates:
            if re.search(pattern, f"{request.method} {request.full_path.removesuffix('?')}"):
                gate.enter()
        if upload := request.args.get("uploadId"):
            sizes = self._part_sizes.setdefault(upload, {})
            if request.method == "PUT" and "x-amz-copy-source" not in request.headers:
                size = request.headers.get("x-amz-decoded-content-length", request.content_length)
                sizes[int(request.args["partNumber"])] = int(size)
            elif request.method == "POST" and len(sizes) > 1:
                *others, last = (sizes[number] for number in sorted(sizes))
                if len(set(others)) > 1 or last > others[0]:
                    request.get_data()
                    return Response("<Error><Code>InvalidPart</Code><Message>Unequal parts</Message></Error>", 400)
        return Response.from_app(self._moto, request.environ, buffered=True)

    def gather(self, pattern, count):
        """Hold matching requests until `count` wait at once. The gate's `was_full` tells whether they ever did."""
        self._gates.append((pattern, gate := Gate(count)))
        return gate

    def put(self, url, content):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        self.client.put_object(Bucket=bucket, Key=key, Body=content)
        return url

    def get(self, url):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def urls(self, below):
        bucket, _, prefix = below.removeprefix("s3://").partition("/")
        listed = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        return [f"s3://{bucket}/{item['Key']}" for item in listed]

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket="bucket").get("Uploads", [])

    def close(self):
        super().close()
        if hasattr(self, "client"):
            from moto.s3.models import s3_backends

            s3_backends.reset()
            self._back_door.close()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{"text": r} if isinstance(r, str) else r for r in rows]), sink, **options)
    return sink.getvalue()


def seeded(project, url):
    """Copy the pinned tokenizers into the store at `url`: loading one takes seconds."""
    for file in (local := Folder(str(project.tokenizers.store))).files():
        Folder(url).write(file.name, local.read(file.name))
    return url


def readme(configs, **settings):
    """A dataset card. `configs` maps each config to its splits, and those to a glob."""
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": path} for s, path in splits.items()], **settings}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n# A dataset\n".encode()


@pytest.fixture
def only_loopback(tokenizers, monkeypatch):
    """Fail on any look-up of another host, and shorten the waits between tries."""
    for name in (GPT2, SMOL):
        tokenizers.folder(name)  # the only downloads, so they come first
    look_up, refused = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            refused.append(host)
            raise AssertionError(f"A test tried to reach {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(LIMITS, "request_retry_seconds", (0, 0, 0))
    yield
    assert not refused


@pytest.fixture
def web(only_loopback):
    with contextlib.closing(Web()) as server:
        yield server


@pytest.fixture
def s3(only_loopback, monkeypatch, tmp_path):
    """Every S3 client of this process and its children goes to it. It has the bucket `bucket`."""
    from s3fs import S3FileSystem

    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries under test are ours
    monkeypatch.setenv("MOTO_S3_DEFAULT_KEY_BUFFER_SIZE", str(1 << 20))  # larger objects stay out of memory
    with contextlib.closing(S3()) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        S3FileSystem.clear_instance_cache()
        server.client.create_bucket(Bucket="bucket")
        yield server
        S3FileSystem.clear_instance_cache()


@pytest.fixture(params=["local", "s3", "hub"])
def put(request, project):
    """Stores files in in/, and gives a function from a pattern to the keys of a source that reads it."""

    def store(files):
        files = files if isinstance(files, dict) else dict.fromkeys(files, jsonl(["a"]))
        if request.param == "hub":
            request.getfixturevalue("hub").commit("org/data", {f"in/{name}": data for name, data in files.items()})
            return lambda pattern: {"hf_dataset": "org/data", "files": pattern}
        for name, data in files.items():
            if request.param == "s3":
                request.getfixturevalue("s3").put(f"s3://bucket/in/{name}", data)
            project.write(f"in/{name}", data)
        return lambda pattern: {"path": f"{'s3://bucket' if request.param == 's3' else project.root}/{pattern}"}

    return store
