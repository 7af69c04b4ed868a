"""A stand-in for the Hub on this machine, which serves folders to the real client."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
from helpers import contents


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        name, kind, revision, file = re.match(r"/([^/]+/?[^/]*)/?([^/]*)/?([^/]*)/?(.*)", path).groups()
        if name not in self.server.revisions:
            return self._answer(404, X_Error_Code="RepoNotFound")
        if (revision or "main") not in self.server.revisions[name]:
            return self._answer(404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.revisions[name][revision or "main"]
        if kind == "resolve" and file not in files:
            return self._answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if kind == "resolve":
            return self._answer(200, files[file], X_Repo_Commit=commit, ETag=_hash(files[file]))
        listed = [
            {"type": "file", "path": each, "rfilename": each, "size": len(data), "oid": _hash(data)}
            for each, data in files.items()
            if each.startswith(file)
        ]
        info = {"id": name, "sha": commit, "siblings": listed, "tags": []}
        return self._answer(200, json.dumps(listed if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = {}

    def push(self, name, folder, branch="main"):
        """Returns the commit."""
        files = contents(folder)
        commit = _hash(b"".join(files.values()))
        self.revisions.setdefault(name, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


@contextlib.contextmanager
def serving(cache, monkeypatch):
    """This process then knows no other Hub, and no other cache."""
    with _Hub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, huggingface_hub.file_download):  # older clients keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(cache), raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first address
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address)
        assert huggingface_hub.HfApi().endpoint == address
        yield hub
        hub.shutdown()
