"""A Hugging Face Hub on loopback, with a second server for its large files, and the faults that tests ask for."""

import hashlib
import json
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

NAME = "some-one/tiny_1.5"
WEIGHTS = "model.safetensors"


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent: int | None = None  # The connection closes after this many bytes of the body.
    gate: threading.Event | None = None  # With `sent`, the rest follows once this is set.


@dataclass
class Request:
    server: str
    method: str
    path: str
    headers: dict


def is_large(name):
    return name.endswith(".safetensors")


def git_hash(contents):
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def etag(name, contents):
    return hashlib.sha256(contents).hexdigest() if is_large(name) else git_hash(contents)


def error(status, code):
    return Reply(status, b"{}", {"X-Error-Code": code})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        request = Request(self.server.role, self.command, unquote(urlsplit(self.path).path), dict(self.headers))
        reply = self.server.hub.answer(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body[: reply.sent])
            if reply.gate and reply.gate.wait(60):
                self.wfile.write(reply.body[reply.sent :])
            self.close_connection = reply.sent is not None

    do_HEAD = do_GET

    def handle(self):
        with suppress(OSError):  # A client may hang up at any time.
            super().handle()

    def log_message(self, *_):
        pass


class MockHub:
    def __init__(self, certificate=None):
        """`certificate` is a file with a key, and makes the Hub, but not its file server, speak HTTPS."""
        self.commits, self.main, self.requests, self.faults, self.servers = {}, {}, [], [], []
        self.url, self.storage_url = self.serve("hub", certificate), self.serve("storage")

    def serve(self, role, certificate=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.servers.append(server)
        return f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, model, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[model, commit], self.main[model] = dict(files), commit
        return commit

    def spoil(self, ending, change, times=1, method="GET", status=(200, 206)):
        """`change` gets the right replies to the next requests whose path has this ending, and returns others."""
        self.faults.append({"ending": ending, "change": change, "times": times, "method": method, "status": status})

    def transfers(self):
        """The requests that got a file's contents, or would have but for a fault."""
        return [r for r in self.requests if r.method == "GET" and r.path.startswith("/files/")]

    def fetched(self):
        return [request.path.split("/", 5)[5] for request in self.transfers()]

    def answer(self, request):
        self.requests.append(request)
        reply = self.right_reply(request)
        for fault in self.faults:
            matches = request.path.endswith(fault["ending"]) and request.method == fault["method"]
            if matches and reply.status in fault["status"] and fault["times"] > 0:
                fault["times"] -= 1
                return fault["change"](reply)
        return reply

    def right_reply(self, request):
        match request.path.split("/")[1:]:
            case ["api", "models", owner, name, kind, revision, *rest]:
                pass
            case ["files" as kind, owner, name, revision, *rest] | [owner, name, "resolve" as kind, revision, *rest]:
                pass
            case _:
                return Reply(404)
        model, path = f"{owner}/{name}", "/".join(rest)
        if model not in self.main:
            return error(404, "RepoNotFound") if "Authorization" in request.headers else Reply(401)
        commit = self.main[model] if revision == "main" else revision
        files = self.commits.get((model, commit))
        if files is None:
            return error(404, "RevisionNotFound")
        if kind == "revision":
            listing = {"id": model, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return Reply(200, json.dumps(listing).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": each, "size": len(c), "oid": git_hash(c)} for each, c in files.items()]
            return Reply(200, json.dumps([each for each in tree if each["path"].startswith(path)]).encode())
        if path not in files:
            return Reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        contents = files[path]
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve":
            place = f"/files/{model}/{commit}/{quote(path)}"
            if not is_large(path):
                return Reply(307, b"moved", headers | {"Location": place})
            linked = {"X-Linked-Etag": f'"{etag(path, contents)}"', "X-Linked-Size": len(contents)}
            return Reply(302, b"moved", headers | linked | {"Location": self.storage_url + place})
        headers["ETag"] = f'W/"{etag(path, contents)}"'
        if "Range" not in request.headers:
            return Reply(200, contents, headers)
        first = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {first}-{len(contents) - 1}/{len(contents)}"
        return Reply(206, contents[first:], headers)
