"""A mock of the Hub's HTTP API on the loopback address, with the endpoints that upload and download a model."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.repositories`, which maps each repository's name to its file contents by path."""

    def log_message(self, *_):
        pass

    def send_reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def compute_commit_hash(self, name):
        return hashlib.sha1(repr(sorted(self.server.repositories[name].items())).encode()).hexdigest()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.send_reply(
                {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            return self.apply_commit(match[1], map(json.loads, body.splitlines()))
        return self.send_reply({}, 200 if path == "/api/validate-yaml" else 404)

    def create_repository(self, request):
        name = "{organization}/{name}".format(**request)
        if name not in self.server.repositories:
            self.server.repositories[name] = {}
            self.server.is_private[name] = bool(request.get("private") or request.get("visibility") == "private")
        self.send_reply({"url": f"{self.server.url}/{name}"})

    def apply_commit(self, name, operations):
        files = self.server.repositories[name]
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        commit = self.compute_commit_hash(name)
        self.send_reply({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        match = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path)
        )
        if not match or match[1] not in self.server.repositories:
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        name, action, path = match.groups()
        files = self.server.repositories[name]
        commit = self.compute_commit_hash(name)
        if action == "tree" and not path:
            return self.send_reply(
                [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in files]
            )
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.send_reply(
                {"id": name, "sha": commit, "private": self.server.is_private[name], "siblings": siblings}
            )
        if path not in files:
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.send_reply(files[path], ETag=f'"{hashlib.sha1(files[path]).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def get_client_environment(hub, cache_directory):
    """Return the environment variables with which a subprocess uses `hub`."""
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache_directory), "HF_TOKEN": "hf_test"}
    return os.environ | settings | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}


@contextmanager
def run_mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.is_private = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
