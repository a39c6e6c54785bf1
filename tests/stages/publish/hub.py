"""One model repository of a Hub, for the real huggingface_hub client without Xet."""

import base64
import hashlib
import json

import yaml

from tests.stages.publish.stand_in import StandIn

REPO = "acme/tiny"


def _is_large(name):
    return name.endswith(".safetensors")


def _oid(name, content):
    blob = b"blob %d\0%b" % (len(content), content)
    return (hashlib.sha256(content) if _is_large(name) else hashlib.sha1(blob)).hexdigest()


class Hub(StandIn):
    key = "hf_MARKEDtoken"

    def __init__(self):
        super().__init__()
        self.private, self.commits, self.large = None, [], {}
        self.gated, self.history = False, {}
        self.files = {".gitattributes": b"*.safetensors filter=lfs\n"}

    @property
    def head(self):
        return f"{len(self.commits) + 1:040x}"

    def needs_key(self, request):
        is_open = request.command in ("GET", "HEAD") and not self.private
        return request.command != "PUT" and not is_open

    def answer(self, request):
        route, api = request.route, f"/api/models/{REPO}"
        if route == "POST /api/repos/create":
            return self._create(json.loads(request.body))
        if route == "POST /api/validate-yaml":
            header = yaml.safe_load(json.loads(request.body)["content"].split("---\n")[1])
            assert "license" not in header or header["license"]
            return 200, {}
        assert self.private is not None, "there is no such repository"
        if route.startswith(f"GET {api}/tree/"):
            return 200, [
                {"type": "file", "path": name, "size": len(content), "oid": _oid(name, content)}
                for name, content in self.files.items()
            ]
        if route.startswith(f"GET {api}"):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {
                "id": REPO,
                "private": self.private,
                "gated": self.gated,
                "sha": self.head,
                "siblings": siblings,
            }
        if route == f"POST {api}/preupload/main":
            return 200, {"files": [*map(self._mode, json.loads(request.body)["files"])]}
        if route == f"POST /{REPO}.git/info/lfs/objects/batch":
            return 200, {"objects": [*map(self._action, json.loads(request.body)["objects"])]}
        if route.startswith("PUT /large/"):
            oid = hashlib.sha256(request.body).hexdigest()
            assert route.endswith(oid)
            self.large[oid] = request.body
            return 200, {}
        if route == f"POST {api}/commit/main":
            return self._commit([json.loads(line) for line in request.body.splitlines()])
        return self._download(route.partition(" ")[2])

    def push(self, files):
        """A commit by someone else. None deletes a file."""
        self.history[self.head] = self.files
        self.files = {name: new for name, new in (self.files | files).items() if new is not None}
        self.commits.append("By someone else")

    def _download(self, path):
        direct, cached = f"/{REPO}/resolve/", f"/api/resolve-cache/models/{REPO}/"
        assert path.startswith((direct, cached))
        revision, _, name = path.removeprefix(direct).removeprefix(cached).partition("/")
        commit = self.head if revision == "main" else revision
        files = self.files if commit == self.head else self.history.get(commit)
        if files is None:
            return 404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"}
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return 404, b"Entry not found", headers | {"X-Error-Code": "EntryNotFound"}
        if path.startswith(direct) and not _is_large(name):
            return 307, b"", headers | {"Location": f"{cached}{commit}/{name}"}
        return 200, files[name], headers | {"ETag": f'"{_oid(name, files[name])}"'}

    def _create(self, body):
        assert f"{body['organization']}/{body['name']}" == REPO
        exists = self.private is not None
        self.private = self.private if exists else body["visibility"] == "private"
        return 409 if exists else 200, {"url": f"{self.address}/{REPO}"}

    def _mode(self, file):
        name = file["path"]
        mode = {"uploadMode": "lfs" if _is_large(name) else "regular", "shouldIgnore": False}
        return {
            "path": name,
            **mode,
            "oid": _oid(name, self.files[name]) if name in self.files else None,
        }

    def _action(self, wanted):
        upload = {"actions": {"upload": {"href": f"{self.address}/large/{wanted['oid']}"}}}
        return wanted | ({} if wanted["oid"] in self.large else upload)

    def _commit(self, lines):
        header, *changes = lines
        if header["value"].get("parentCommit", self.head) != self.head:
            return 412, {"error": "A commit has happened since."}
        self.history[self.head] = dict(self.files)
        for kind, value in ((each["key"], each["value"]) for each in changes):
            if kind == "deletedFile":
                del self.files[value["path"]]
            elif kind == "lfsFile":
                self.files[value["path"]] = self.large[value["oid"]]
            else:
                self.files[value["path"]] = base64.b64decode(value["content"])
        self.commits.append(header["value"]["summary"])
        return 200, {
            "commitUrl": f"{self.address}/{REPO}/commit/{self.head}",
            "commitOid": self.head,
        }
