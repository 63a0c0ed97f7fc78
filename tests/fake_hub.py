"""A small Hugging Face Hub on loopback, which can be made to fail."""

import json
import re
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME = "someone/tiny"


class FakeHub(ThreadingHTTPServer):
    """Serves one model, whose main branch is the folder that was pushed last."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = []
        self.faults = {}
        """By the end of a request's path: an HTTP status, or "silence"."""
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, folder):
        """Make the folder's files the head of main, and return the commit."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.main = sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return self.main

    def close(self):
        """From now on, connections are refused."""
        self.closed.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.requests.append(path)
        fault = next((fault for ending, fault in hub.faults.items() if path.endswith(ending)), None)
        if fault == "silence":
            return hub.closed.wait()
        if fault:
            return self.answer(fault)
        match = re.fullmatch(f"(?:/api/models)?/{NAME}/(tree|resolve)/([^/]+)/?(.*)", path)
        if not match:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        verb, revision, filename = match.groups()
        commit = hub.main if revision == "main" else revision
        files = hub.commits.get(commit)
        if files is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.answer(200, body=json.dumps(listing).encode())
        if filename not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": sha1(files[filename]).hexdigest()}, files[filename])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
