"""An imitation of the Hub's API for one dataset, on loopback. It answers as huggingface_hub's source expects."""

import json
import re
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

DATASET = "me/rivers"
WRITE_TOKEN = "hf_dummy_write_token"


class DatasetHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created_with = None
        self.files = None
        """The main branch, or None while there is no dataset."""
        self.commits = []
        """The paths that each commit changed."""
        self.ignored = set()
        self.commit_status = 200
        self.large_files = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/storage/"):
            hub.large_files[path.removeprefix("/storage/")] = body
            return self.answer(200)
        if self.headers.get("Authorization") != f"Bearer {WRITE_TOKEN}":
            return self.answer(403, {"error": "no"}, {"X-Error-Message": "This token cannot write"})
        if path == "/api/validate-yaml":
            return self.answer(200)
        if path == "/api/repos/create":
            hub.created_with, hub.files = json.loads(body), {}
            return self.answer(200, {"url": f"{hub.url}/datasets/{DATASET}"})
        if path == f"/datasets/{DATASET}.git/info/lfs/objects/batch":
            return self.offer_uploads(json.loads(body)["objects"])
        match = re.fullmatch(f"(?:/api)?/datasets/{DATASET}/([\\w-]+)/([^/]+)/?(.*)", path)
        if not match or hub.files is None:
            return self.not_found("RepoNotFound")
        verb, revision, name = match.groups()
        if verb == "auth-check":
            return self.answer(200)
        if revision != "main":
            return self.not_found("RevisionNotFound")
        return getattr(self, verb)(name, body)

    do_POST = do_PUT = do_GET  # noqa: N815

    def tree(self, folder, _):
        prefix = f"{folder}/" if folder else ""
        kinds = {}
        for path in self.server.files:
            if path.startswith(prefix):
                name, is_folder, _ = path.removeprefix(prefix).partition("/")
                kinds[prefix + name] = "directory" if is_folder else "file"
        if folder and not kinds:
            return self.not_found("EntryNotFound")
        return self.answer(200, [{"type": kind, "path": path, "size": 0, "oid": "0"} for path, kind in kinds.items()])

    def resolve(self, name, _):
        if name not in self.server.files:
            return self.not_found("EntryNotFound")
        return self.answer(200, self.server.files[name])

    def preupload(self, _, body):
        modes = []
        for file in json.loads(body)["files"]:
            mode = "lfs" if file["path"].endswith(".parquet") else "regular"
            modes.append(
                {"path": file["path"], "uploadMode": mode, "shouldIgnore": file["path"] in self.server.ignored}
            )
        return self.answer(200, {"files": modes})

    def offer_uploads(self, objects):
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/storage/{item['oid']}"}}
        return self.answer(200, {"transfer": "basic", "objects": objects})

    def commit(self, _, body):
        hub = self.server
        if hub.commit_status != 200:
            return self.answer(hub.commit_status)
        _, *operations = map(json.loads, body.splitlines())
        for operation in operations:
            file = operation["value"]
            if operation["key"] == "deletedFile":
                del hub.files[file["path"]]
            elif operation["key"] == "lfsFile":
                hub.files[file["path"]] = hub.large_files[file["oid"]]
            else:
                hub.files[file["path"]] = b64decode(file["content"])
        hub.commits.append(sorted(operation["value"]["path"] for operation in operations))
        return self.answer(200, {"commitUrl": f"{hub.url}/datasets/{DATASET}/commit/1", "commitOid": "1"})

    def not_found(self, code):
        return self.answer(404, headers={"X-Error-Code": code})

    def answer(self, status, content=None, headers=None):
        body = content if isinstance(content, bytes) else json.dumps({} if content is None else content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
