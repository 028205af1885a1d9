"""Two servers on 127.0.0.1 that stand in for the Hub and its CDN.

As on the real Hub, `/resolve/` redirects a large file to a signed URL that expires, and a small one to a cache of its
own. A listing comes in pages, and masks the hashes of a gated repository for those who may not read it.
"""

import contextlib
import json
import posixpath
import re
import threading
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from werkzeug import Response

from support.loopback import Server, file_response, sha256


def _refusal(status, code):
    return Response(json.dumps({"error": code}), status, {"X-Error-Code": code}, mimetype="application/json")


def _is_in_lfs(path, content):
    return path.endswith((".parquet", ".bin", ".zst", ".gz", ".zip")) or len(content) > 100_000


class Cdn(Server):
    SECRET = "cdn-secret"

    def __init__(self):
        self.files, self.now = {}, 0
        super().__init__()

    def sign(self, content):
        self.files[f"/{sha256(content)}"] = content
        return f"{self.url}/{sha256(content)}?Expires={self.now + 3600}&Signature={self.SECRET}{uuid.uuid4().hex}"

    def answer(self, request):
        if not request.args.get("Signature", "").startswith(self.SECRET) or int(request.args["Expires"]) <= self.now:
            return Response("<Error><Code>AccessDenied</Code></Error>", 403)
        return file_response(request, self.files[request.path])


class Hub(Server):
    TOKEN = "hf_MadeUpForTheLoopbackHub"
    PAGE = 50
    _REPO = r"(?P<repo>[^/]+/[^/]+)"
    _ROUTES = (
        rf"/api/(?P<resolve>resolve-cache)/(?:datasets|models)/{_REPO}/(?P<revision>[^/]+)/(?P<path>.+)",
        rf"/api/(?:datasets|models)/{_REPO}(?:/revision/(?P<revision>.+))?",
        rf"/api/(?:datasets|models)/{_REPO}/(?P<tree>tree)/(?P<revision>[^/]+)/?(?P<path>.*)",
        rf"(?:/datasets)?/{_REPO}/(?P<resolve>resolve)/(?P<revision>[^/]+)/(?P<path>.+)",
    )

    def __init__(self):
        self.revisions, self.gated, self.private = {}, set(), set()
        self.cdn = Cdn()
        self.stalled, self.has_stalled, self.goes_on = None, threading.Event(), threading.Event()
        """A request whose path matches `stalled` gets no answer until `goes_on` is set."""
        super().__init__()

    def close(self):
        self.goes_on.set()
        super().close()
        self.cdn.close()

    def commit(self, repo, files, branch="main"):
        """Add or replace files, delete those that are None, and return the new commit."""
        revisions, commit = self.revisions.setdefault(repo, {}), uuid.uuid4().hex + "0" * 8
        files = {**revisions.get("main", ("", {}))[1], **files}
        kept = {path: content for path, content in files.items() if content is not None}
        revisions[branch] = revisions[commit] = (commit, kept)
        return commit

    def add_tokenizer(self, repo, folder):
        self.commit(repo, {file.name: file.read_bytes() for file in Path(folder).iterdir()})

    def answer(self, request):
        if self.stalled and re.search(self.stalled, request.path):
            self.has_stalled.set()
            self.goes_on.wait()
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
            return self._tree(request, files, asked["path"], masked=repo in self.gated and not allowed)
        if "resolve" not in asked:
            return Response(json.dumps({"id": repo, "sha": commit}), mimetype="application/json")
        if repo in self.gated and not allowed and asked["path"] != "README.md":
            return _refusal(401, "GatedRepo")
        return self._resolve(request, repo, commit, files, asked["path"])

    def _resolve(self, request, repo, commit, files, path):
        if (content := files.get(path)) is None:
            response = _refusal(404, "EntryNotFound")
        elif request.path.startswith("/api/resolve-cache/"):
            response = file_response(request, content)
        elif _is_in_lfs(path, content):
            linked = {"X-Linked-Etag": f'"{sha256(content)}"', "X-Linked-Size": len(content)}
            response = Response("", 302, {"Location": self.cdn.sign(content), **linked})
        else:
            kind = "datasets" if request.path.startswith("/datasets/") else "models"
            response = Response("", 307, {"Location": f"/api/resolve-cache/{kind}/{repo}/{commit}/{quote(path)}"})
        response.headers["X-Repo-Commit"] = commit
        return response

    def _tree(self, request, files, folder, masked):
        items = {}
        for path, content in files.items():
            items[path] = {"type": "file", "path": path, "size": len(content), "oid": sha256(content)[:40]}
            if _is_in_lfs(path, content):
                items[path]["lfs"] = {
                    "oid": "*" * 64 if masked else sha256(content),
                    "size": len(content),
                    "pointerSize": 134,
                }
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
