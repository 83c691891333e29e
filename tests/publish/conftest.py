"""A loopback Hub, with as much of the protocol as the real client needs to publish and download."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants, hf_api

WRITER, READER = "hf_" + "w" * 34, "hf_" + "r" * 34
REPO = r"(?P<name>[^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(repr((self.commits, sorted(self.files))).encode()).hexdigest()


def oid(path, content):
    if path.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.routes = {}, {}, []
        self.failing = None  # a route that fails
        self.forces_public = False
        self.organisations = {"acme": "write", "watched": "read"}  # the user's role in each
        self.scopes = None  # makes the writer's token a fine-grained one

    def add(self, name, private, files=()):
        self.repos[name] = Repo(private, dict(files))


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        "create": r"POST /api/repos/create",
        "whoami": r"GET /api/whoami-v2",
        "may_write": rf"GET /api/models/{REPO}/auth-check/write",
        "validate": r"POST /api/validate-yaml",
        "preupload": rf"POST /api/models/{REPO}/preupload/main",
        "batch": rf"POST /{REPO}\.git/info/lfs/objects/batch",
        "store": r"PUT /blobs/(?P<blob>\w+)",
        "commit": rf"POST /api/models/{REPO}/commit/main",
        "tree": rf"GET /api/models/{REPO}/tree/\w+/?",
        "info": rf"GET /api/models/{REPO}(?:/revision/\w+)?",
        "resolve": rf"(?:GET|HEAD) /{REPO}/resolve/\w+/(?P<path>.+)",
    }

    def route(self):
        hub, line = self.server, f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        for route, pattern in self.ROUTES.items():
            if not (match := re.fullmatch(pattern, line)):
                continue
            hub.routes.append(route)
            values = match.groupdict()
            if token not in (WRITER, READER) and route != "store":
                return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
            if token == READER and route in ("create", "may_write", "preupload", "commit"):
                return self.answer({"error": "Forbidden"}, 403)
            if route == hub.failing:
                return self.answer({"error": "Out of storage"}, 507)
            if "name" in values:
                self.name = values.pop("name")
                if self.name not in hub.repos:
                    return self.answer({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})
                self.repo = hub.repos[self.name]
            return getattr(self, route)(**values)
        return self.answer({"error": "Not found"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def answer(self, value, status=200, headers=()):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for header in {"Content-Length": str(len(content)), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

    def create(self):
        hub, asked = self.server, json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in hub.repos else 200
        if status == 200:
            hub.add(name, asked.get("visibility") == "private" and not hub.forces_public)
        self.answer({"url": f"{hub.url}/{name}"}, status)

    def whoami(self):
        hub, reads = self.server, READER in self.headers["Authorization"]
        token = {"role": "read" if reads else "write"}
        if hub.scopes is not None:
            token = {"role": "fineGrained", "fineGrained": {"global": [], "scoped": hub.scopes}}
        orgs = [{"name": name, "roleInOrg": role} for name, role in hub.organisations.items()]
        self.answer({"name": "ann", "orgs": orgs, "auth": {"type": "access_token", "accessToken": token}})

    def may_write(self):
        owner = self.name.partition("/")[0]
        allowed = owner == "ann" or self.server.organisations.get(owner) == "write"
        self.answer({} if allowed else {"error": "Forbidden"}, 200 if allowed else 403)

    def validate(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if re.fullmatch(r"[\w.-]+/[\w.-]+", metadata.get("base_model", "a/b")):
            return self.answer({})
        return self.answer({"errors": [{"message": '"base_model" is not valid'}]}, 400)

    def preupload(self):
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(".safetensors") else "regular",
                "shouldIgnore": False,
                "oid": oid(path, self.repo.files[path]) if path in self.repo.files else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.answer({"files": files})

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{entry['oid']}"}}
        self.answer({"objects": objects})

    def store(self, blob):
        self.server.blobs[blob] = self.body
        self.answer({})

    def commit(self):
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"]["parentCommit"] != self.repo.sha:
            return self.answer({"error": "A commit has happened since"}, 412)
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del self.repo.files[value["path"]]
            elif operation["key"] == "lfsFile":
                self.repo.files[value["path"]] = self.server.blobs[value["oid"]]
            else:
                self.repo.files[value["path"]] = base64.b64decode(value["content"])
        self.repo.commits += 1
        sha = self.repo.sha
        return self.answer({"commitUrl": f"{self.server.url}/{self.name}/commit/{sha}", "commitOid": sha})

    def tree(self):
        files = self.repo.files.items()
        self.answer([{"type": "file", "path": p, "size": len(c), "oid": oid(p, c)} for p, c in files])

    def info(self):
        siblings = [{"rfilename": path} for path in self.repo.files]
        self.answer(
            {"id": self.name, "sha": self.repo.sha, "private": self.repo.private, "siblings": siblings}
        )

    def resolve(self, path):
        headers = {"X-Repo-Commit": self.repo.sha}
        if path not in self.repo.files:
            return self.answer({"error": "Not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        content = self.repo.files[path]
        return self.answer(content, 200, headers | {"ETag": f'"{oid(path, content)}"'})


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """Points the real client at the loopback Hub, with an empty cache and a token that may write."""
    home = tmp_path_factory.mktemp("hf")
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hub.reader = READER
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub
        hub.shutdown()
