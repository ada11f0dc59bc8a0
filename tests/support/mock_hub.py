"""A Hugging Face Hub on the loopback address, with one repository, `a/b`, for the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants, hf_api


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        asked = re.fullmatch(r"(?:/api/models)?/a/b/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = map(unquote, asked.groups())
        commits = {commit_of(each): files for each, files in hub.revisions.items()}
        commit = revision if revision in commits else commit_of(revision)
        if commit not in commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        if kind != "resolve":
            tree = [{"type": "file", "path": x, "size": len(data), "oid": "0"} for x, data in files.items()]
            return self.answer(200, json.dumps(tree if kind == "tree" else {"id": "a/b", "sha": commit}).encode(), {})
        if name not in files:
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        data, headers["ETag"] = files[name], f'"{hashlib.sha1(files[name]).hexdigest()}"'
        if hub.ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            first, last = int(part[1]), min(int(part[2]), len(data) - 1)
            return self.answer(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
        if self.command == "GET" and "Range" not in self.headers:
            hub.downloaded.append(name)
        return self.answer(200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache, patch):
    """Gives the server. `revisions` has each branch's files by name, and `downloaded` the files that went whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.revisions, hub.requests, hub.downloaded, hub.ranges = {"main": {}}, [], [], True
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", address)
        patch.setenv("no_proxy", "127.0.0.1")
        close_session()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            close_session()
