"""Servers on 127.0.0.1 that stand in for the Hub, S3 and a web server, count what they send, and fail on request.

A test module imports the fixtures that it uses.
"""

import contextlib
import functools
import hashlib
import io
import json
import logging
import posixpath
import re
import socket
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support import GPT2, SMOL
from tokenblend.fs.folder import Folder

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


def _refusal(status, code):
    return Response(json.dumps({"error": code}), status, {"X-Error-Code": code}, mimetype="application/json")


class Hub(Server):
    TOKEN = "hf_MadeUpForTheLoopbackHub"
    PAGE = 50
    _REPO = r"(?P<repo>[^/]+/[^/]+)"
    _ROUTES = (
        rf"/api/(?:datasets|models)/{_REPO}(?:/revision/(?P<revision>.+))?",
        rf"/api/(?:datasets|models)/{_REPO}/(?P<tree>tree)/(?P<revision>[^/]+)/?(?P<path>.*)",
        rf"(?:/datasets)?/{_REPO}/(?P<resolve>resolve)/(?P<revision>[^/]+)/(?P<path>.+)",
    )

    def __init__(self):
        self.revisions, self.gated, self.private = {}, set(), set()
        self.cdn = None
        """A `Web` to redirect downloads to, as the real Hub does for large files."""
        super().__init__()

    def commit(self, repo, files, branch="main"):
        """Add or replace files, and return the new commit."""
        revisions, commit = self.revisions.setdefault(repo, {}), uuid.uuid4().hex + "0" * 8
        revisions[branch] = revisions[commit] = (commit, {**revisions.get("main", ("", {}))[1], **files})
        return commit

    def add_tokenizer(self, repo, folder):
        self.commit(repo, {file.name: file.read_bytes() for file in Path(folder).iterdir()})

    def answer(self, request):
        match = next(filter(None, (re.fullmatch(route, request.path) for route in self._ROUTES)), None)
        if not match:
            return Response("", 404)
        asked, repo = match.groupdict(), match["repo"]
        allowed = request.headers.get("Authorization") == f"Bearer {self.TOKEN}"
        if repo not in self.revisions or (repo in self.private and not allowed):
            return _refusal(404 if allowed else 401, "RepoNotFound")
        if (revision := asked["revision"] or "main") not in self.revisions[repo]:
            return _refusal(404, "RevisionNotFound")
        commit, files = self.revisions[repo][revision]
        if "tree" in asked:
            return self._tree(request, files, asked["path"])
        if "resolve" not in asked:
            return Response(json.dumps({"id": repo, "sha": commit}), mimetype="application/json")
        if repo in self.gated and not allowed and asked["path"] != "README.md":
            return _refusal(401, "GatedRepo")
        return self._resolve(request, commit, files, asked["path"])

    def _resolve(self, request, commit, files, path):
        if (content := files.get(path)) is None:
            response = _refusal(404, "EntryNotFound")
        elif self.cdn and path != "README.md":
            self.cdn.files[f"/{sha256(content)}"] = content
            location = f"{self.cdn.url}/{sha256(content)}?Signature=cdn-secret"
            linked = {"X-Linked-Etag": f'"{sha256(content)}"', "X-Linked-Size": len(content)}
            response = Response("", 302, {"Location": location, **linked})
        else:
            response = file_response(request, content)
        response.headers["X-Repo-Commit"] = commit
        return response

    def _tree(self, request, files, folder):
        items = {}
        for path, content in files.items():
            items[path] = {"type": "file", "path": path, "size": len(content), "oid": sha256(content)[:40]}
            if path.endswith((".parquet", ".bin", ".zst")):
                items[path]["lfs"] = {"oid": sha256(content), "size": len(content), "pointerSize": 134}
            while path := posixpath.dirname(path):
                items[path] = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
        if folder and items.get(folder, {}).get("type") != "directory":
            return _refusal(404, "EntryNotFound")
        recursive = request.args.get("recursive", "").lower() == "true"
        below = [path for path in sorted(items) if path.startswith(f"{folder}/" if folder else "")]
        listed = [items[path] for path in below if recursive or posixpath.dirname(path) == folder]
        start = int(request.args.get("cursor", 0))
        response = Response(json.dumps(listed[start : start + self.PAGE]), mimetype="application/json")
        if start + self.PAGE < len(listed):
            following = f"{self.url}{quote(request.path)}?recursive={recursive}&cursor={start + self.PAGE}"
            response.headers["Link"] = f'<{following}>; rel="next"'
        return response


class S3(Server):
    """moto. Tests look at it through `client`, which no fault applies to and no count includes."""

    def __init__(self, counted=True):
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        super().__init__()
        if counted:
            import boto3

            self._back_door = S3(counted=False)
            self.client = boto3.client("s3", endpoint_url=self._back_door.url)

    def answer(self, request):
        return Response.from_app(self._moto, request.environ, buffered=True)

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
    monkeypatch.setattr("tokenblend.fs.filesystems._RETRY_DELAYS_SECONDS", (0, 0, 0))
    yield
    assert not refused


@pytest.fixture
def web(only_loopback):
    with contextlib.closing(Web()) as server:
        yield server


@pytest.fixture
def hub(only_loopback, monkeypatch, tmp_path_factory):
    """Child processes find it through the environment. This one has read that already, and is patched."""
    import datasets
    from huggingface_hub import HfFileSystem, constants

    home = tmp_path_factory.mktemp("hf-home")
    with contextlib.closing(Hub()) as server:
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(home))
        for module, name, value in [
            (constants, "ENDPOINT", server.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(home / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_TOKEN_PATH", str(home / "token")),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_DATASETS_CACHE", home / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", home / "downloads"),
        ]:
            monkeypatch.setattr(module, name, value)
        HfFileSystem.clear_instance_cache()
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
