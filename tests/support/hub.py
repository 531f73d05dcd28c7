"""A hub on a loopback port that speaks to the real client, and misbehaves on request.

with LoopbackHub() as hub:
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.add_official([val_tokens, train_tokens_1, train_tokens_2])
    hub.faults["fineweb_train_000001.bin"] = [503, "cut", "flip"]
"""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import numpy as np

from training_code.data import shards
from training_code.data.official import OFFICIAL
from training_code.data.tokenizer import gpt2

_FILE = re.compile(r"/(cdn/)?(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)/(revision|tree)/([^/]+)(?:/(.+))?")
_SMALL_FILES = (".json", ".jsonl", ".txt", ".md", ".csv")


def shard_bytes(tokens):
    return shards.header(len(tokens)) + np.asarray(tokens, shards.TOKEN).tobytes()


class LoopbackHub:
    def __init__(self):
        self.commits = {}
        """By repository and then commit: each file's content. The last commit is `main`."""
        self.faults = {}
        """By file, what happens to its next downloads: a status, `flip`, `short` or `cut`."""
        self.head_faults = {}
        """By file, statuses for its next HEAD requests."""
        self.obeys_range = True
        self.before_download = lambda name: None
        self.requests = []
        self.downloads = Counter()
        self.sent_bytes = Counter()

    def __enter__(self):
        gpt2()  # cached from the real hub, while that is still the one in use
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, repo, files, commit=None):
        """Commit `files`, a dictionary of contents by path. Returns the commit."""
        commit = (
            commit
            or hashlib.sha1(repr(sorted(files)).encode() + b"".join(files.values())).hexdigest()
        )
        self.commits.setdefault(repo, {})[commit] = files
        return commit

    def add_official(self, token_lists, data="fineweb"):
        """Stand-ins for the official shards, validation first. Returns their names."""
        official = OFFICIAL[data]
        files = dict(zip(official.names, map(shard_bytes, token_lists), strict=False))
        self.add(official.repo, files, None if official.revision == "main" else official.revision)
        return list(files)

    def at(self, repo, revision):
        commits = self.commits.get(repo, {})
        commit = next(reversed(commits), None) if revision == "main" else revision
        return commit, commits.get(commit)


def _digest(name, content):
    if name.endswith(_SMALL_FILES):
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if api := _API.fullmatch(path):
            return self._api(hub, *api.groups())
        if not (file := _FILE.fullmatch(path)):
            return self._reply(404)
        on_cdn, repo, revision, name = file.groups()
        commit, files = hub.at(repo, revision)
        if files is None or name not in files:
            code = "RevisionNotFound" if files is None else "EntryNotFound"
            return self._reply(404, {"X-Error-Code": code})
        if self.command == "HEAD" and hub.head_faults.get(name):
            return self._reply(hub.head_faults[name].pop(0))
        content = files[name]
        if on_cdn:
            return self._send(hub, name, content, {})
        headers = {"X-Repo-Commit": commit}
        if name.endswith(_SMALL_FILES):
            return self._send(hub, name, content, headers | {"ETag": f'"{_digest(name, content)}"'})
        linked = {"X-Linked-Etag": f'"{_digest(name, content)}"', "X-Linked-Size": len(content)}
        return self._reply(302, headers | linked | {"Location": f"{hub.url}/cdn{quote(path)}"})

    def _api(self, hub, repo, call, revision, folder):
        commit, files = hub.at(repo, revision)
        if files is None:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        reply = {"id": repo, "sha": commit}
        if call == "tree":
            below = f"{folder}/" if folder else ""
            reply = [_entry(name, data) for name, data in files.items() if name.startswith(below)]
        return self._reply(200 if reply else 404, body=json.dumps(reply).encode())

    def _send(self, hub, name, content, headers):
        if self.command == "HEAD":
            return self._reply(200, headers, content)
        hub.downloads[name] += 1
        hub.before_download(name)
        fault = hub.faults[name].pop(0) if hub.faults.get(name) else None
        if isinstance(fault, int):
            return self._reply(fault, {"Retry-After": 1} if fault == 429 else {})
        if fault == "short":
            content = content[: len(content) // 2]
        status, asked = 200, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.obeys_range:
            start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            if start >= stop:
                return self._reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            status, content = 206, content[start:stop]
        if fault == "flip":
            content = content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]
        headers["Content-Length"] = len(content)
        if fault == "cut":
            content = content[: len(content) // 2]
        hub.sent_bytes[name] += len(content)
        return self._reply(status, headers, content)

    def _reply(self, status, headers=None, body=b""):
        try:
            self.send_response(status)
            for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)
        except ConnectionError:  # the client had what it wanted
            pass

    def log_message(self, *_):
        pass


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": _digest(name, content)}
    if not name.endswith(_SMALL_FILES):
        entry["lfs"] = {"oid": entry["oid"], "size": len(content), "pointerSize": 134}
        entry["oid"] = "0" * 40
    return entry
