"""Just enough of the Hub's HTTP interface for `datasets` to stream from a folder of OWNER/NAME/files."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4
ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(resolve|tree|revision|paths-info)/[^/]+/?(.*))?")


class HubHandler(BaseHTTPRequestHandler):
    """The server has `root`, the folder, and `fetched`, a list that receives the names of files that were read."""

    def do_GET(self):
        url = urlsplit(self.path)
        route = ROUTE.fullmatch(unquote(url.path))
        if not route or not (repository := self.server.root / route[1]).is_dir():
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, path = route.groups()
        target = repository / (path or "")
        if not target.exists():
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.send_file(target)
        if action == "tree":
            found = target.rglob("*") if "recursive=true" in url.query.lower() else target.iterdir()
            return self.reply(200, json.dumps([describe(entry, repository) for entry in sorted(found)]).encode())
        return self.reply(200, json.dumps({"id": name, "sha": COMMIT}).encode())

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, file):
        content = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.command == "GET":
            self.server.fetched.append(file.name)
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers)
        return self.reply(200, content, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def describe(entry, repository):
    kind = "directory" if entry.is_dir() else "file"
    return {"type": kind, "path": entry.relative_to(repository).as_posix(), "size": entry.stat().st_size, "oid": COMMIT}
