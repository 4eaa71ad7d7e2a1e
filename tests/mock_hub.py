"""A mock of Hugging Face's Hub on loopback: listings, signed redirects, ranges and faults."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from huggingface_hub import constants

LFS_SUFFIXES = (".safetensors", ".gguf", ".bin")


def compute_hash(name, data):
    if name.endswith(LFS_SUFFIXES):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def send_reply(self, status, body=b"", headers=None, truncate=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if truncate else body)
        self.close_connection = truncate

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path.partition("?")[0])
        hub.requests.append((self.command, path, self.headers))
        if response := hub.intercept(self.command, path):
            return self.send_reply(*response)
        if match := re.fullmatch(r"/api/models/(.+?)(?:/(revision|tree)/(.+))?", path):
            repo, kind, revision = match.groups()
        elif match := re.fullmatch(r"/(.+?)/(resolve|signed\d+)/([^/]+)/(.+)", path):
            repo, kind, revision, name = match.groups()
        else:
            return self.send_reply(404)
        repo = next((entry for entry in hub.repos if entry.lower() == repo.lower()), None)
        if not repo:
            return self.send_reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.repos[repo].get(revision or "main")):
            return self.send_reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "tree":
            return self.send_reply(
                200, json.dumps([hub.make_tree_entry(*entry) for entry in files.items()]).encode()
            )
        if path.startswith("/api/"):
            siblings = [hub.make_sibling(commit, name) for name in files]
            return self.send_reply(
                200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            )
        self.send_file(hub, repo, commit, kind, name)

    do_HEAD = do_GET

    def send_file(self, hub, repo, commit, kind, name):
        data = hub.corrupt(name, hub.commits[commit][name])
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve":
            headers["ETag"] = f'"{hub.hashes[commit, name]}"'
        if kind == "resolve" and name.endswith(LFS_SUFFIXES):
            signed = f"{hub.storage}/{repo}/signed{hub.signature}/{commit}/{quote(name)}"
            linked = {"X-Linked-Etag": headers.pop("ETag"), "X-Linked-Size": len(data)}
            return self.send_reply(302, headers=headers | linked | {"Location": signed})
        if kind not in ("resolve", f"signed{hub.signature}"):
            return self.send_reply(403)
        if not (range_match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self.send_reply(200, data, headers)
        start, last = map(int, range_match.groups())
        body, truncate = data[start : last + 1], hub.should_truncate(name, start, last)
        if name.endswith(LFS_SUFFIXES):
            hub.sent_sizes.append(len(body) // 2 if truncate else len(body))
            hub.sent_by_file[name] += len(body)
        self.send_reply(
            206, body, headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}, truncate
        )


class HubServer(ThreadingHTTPServer):
    request_queue_size = 64

    def finish_request(self, *request):
        with suppress(ConnectionError):
            super().finish_request(*request)


class MockHub:
    def __init__(self, address, storage):
        self.address, self.storage = address, storage
        self.repos, self.commits, self.hashes = {}, {}, {}
        self.requests, self.sent_sizes = [], []  # the sizes of weight ranges
        self.sent_by_file = Counter()
        self.signature = 0  # changing it expires the signed URLs
        self.intercept = lambda method, path: None  # or (status, body, headers)
        self.should_truncate = lambda name, start, last: False
        self.corrupt = lambda name, data: data  # returns the bytes to serve

    def corrupt_file(self, file_name, offset, length=64, fill=b"\0"):
        """Serve `fill` for these bytes of the file, until `repair_files`."""

        def corrupt(name, data):
            if name != file_name:
                return data
            return (data[:offset] + fill * length + data[offset + length :])[: len(data)]

        self.corrupt = corrupt

    def repair_files(self):
        self.corrupt = lambda name, data: data

    def publish(self, repo, files, revision="main"):
        """Commit `files`, a directory or a dict of bytes by name, and return the commit hash."""
        if not isinstance(files, dict):
            paths = filter(lambda path: path.is_file(), files.rglob("*"))
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.hashes |= {(commit, name): compute_hash(name, data) for name, data in files.items()}
        self.repos.setdefault(repo, {}).update({revision: commit, commit: commit})
        return commit

    def make_sibling(self, commit, name):
        size, file_hash = len(self.commits[commit][name]), self.hashes[commit, name]
        lfs = {"sha256": file_hash, "size": size, "pointerSize": 130}
        return {"rfilename": name, "size": size, "lfs": lfs if len(file_hash) == 64 else None}

    def make_tree_entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": compute_hash("", data)}
        lfs = {"oid": compute_hash(name, data), "size": len(data), "pointerSize": 130}
        return entry | ({"lfs": lfs} if name.endswith(LFS_SUFFIXES) else {})

    def get_fetched_names(self):
        """Return the names of the files of which any part was requested."""
        matches = (re.search(r"/[0-9a-f]{40}/(.+)", path) for _, path, _ in self.requests)
        return {match[1] for match in matches if match}


@contextmanager
def serve_hub(hf_home, monkeypatch):
    servers = [HubServer(("127.0.0.1", 0), HubHandler) for _ in range(2)]
    hub = MockHub(*(f"http://127.0.0.1:{server.server_port}" for server in servers))
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    settings = {"HF_ENDPOINT": hub.address, "HF_HOME": hf_home, "HF_HUB_CACHE": hf_home / "hub"}
    for name, value in (settings | {"HF_HUB_DISABLE_XET": 1, "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "ENDPOINT", hub.address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hf_home / "hub"))
    template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.address)
    monkeypatch.setattr("flashstream.checkpoint.hub.client.RETRY_DELAYS_S", (0.01, 0.01))
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
