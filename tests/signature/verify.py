"""Records what the proxy sends, and has botocore sign the same bytes. Run it with ./run."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

KEYS = Credentials("FIXED", "made-up-secret", "made-up/token+=")
REGION = "eu-west-1"
PATIENCE = 120
WRITERS = 4
Body = bytes | list[bytes] | None
FORWARDED: list[tuple[str, str, Body]] = [
    ("GET", "/%3Clogs-%7Bnow%2Fd%7D%3E/_search?q=a%3Ab+c&pretty&a=*", None),
    ("GET", "/a,b*/_doc/%C3%A9%20~+:@", None),
    ("GET", "//t/./../u/_count?b=2&a-b=1&a=3&a=1", None),
    ("POST", "/t/_search", b'{"size":0}'),
    # A list is sent in chunks.
    ("POST", "/t/_mget", [b"{", b" " * 2_000_000, b"}"]),
]


@dataclass
class Call:
    method: str
    target: str
    headers: Message
    body: bytes

    def actions(self) -> list[dict[str, Any]]:
        plain = gzip.decompress(self.body) if self.headers["Content-Encoding"] else self.body
        return [json.loads(line)["index"] for line in plain.splitlines()[::2]]


class Recorder(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls: list[Call] = []
        self.has_bulk = threading.Event()
        self.released = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Recorder

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        # Unlike `path`, the request line keeps a leading double slash.
        call = Call(self.command, self.requestline.split()[1], self.headers, body)
        self.server.calls.append(call)
        status, reply = 404, {}
        if "/_bulk" in call.target:
            self.server.has_bulk.set()
            self.server.released.wait(PATIENCE)
            items = [{"index": {**it, "result": "created", "status": 201}} for it in call.actions()]
            status, reply = 200, {"took": 1, "errors": False, "items": items}
        text = json.dumps(reply, separators=(",", ":")).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass


def is_rightly_signed(call: Call, service: str) -> bool:
    """botocore hashes the body itself, and builds the canonical request from what has arrived."""
    given = call.headers["Authorization"]
    signed = re.search(r"SignedHeaders=([^,]+)", given)
    assert signed, given
    path, _, query = call.target.partition("?")
    request = AWSRequest(
        call.method,
        f"http://{call.headers['Host']}{path}",
        headers={name: call.headers[name] for name in signed[1].split(";")},
        params=parse_qsl(query, keep_blank_values=True),
        data=call.body,
    )
    request.context["timestamp"] = call.headers["X-Amz-Date"]
    auth = SigV4Auth(KEYS, service, REGION)
    text = auth.string_to_sign(request, auth.canonical_request(request))
    expected = (
        f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, "
        f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(request))}, "
        f"Signature={auth.signature(text, request)}"
    )
    return bool(
        given == expected
        and call.headers["X-Amz-Content-SHA256"] == auth.payload(request)
        and call.headers["X-Amz-Security-Token"] == KEYS.token
    )


def send(address: str, method: str, target: str, body: Body = None) -> str:
    connection = HTTPConnection(address, timeout=PATIENCE)
    connection.request(method, target, body, {"Content-Type": "application/json"})
    return connection.getresponse().read().decode()


def write(address: str, writer: int) -> None:
    action = json.dumps({"index": {"_index": "t", "_id": str(writer)}})
    source = json.dumps({"text": "word " * 1000})
    reply = send(address, "POST", "/_bulk", f"{action}\n{source}\n".encode())
    assert json.loads(reply)["items"][0]["index"]["status"] == 201, reply


def drive(address: str, admin: str, recorder: Recorder) -> None:
    """Holds a first batch until the other writers wait, so that they are merged."""
    with ThreadPoolExecutor(WRITERS) as pool:
        writes = [pool.submit(write, address, 0)]
        assert recorder.has_bulk.wait(PATIENCE), "no bulk arrived"
        writes += [pool.submit(write, address, writer) for writer in range(1, WRITERS)]
        deadline = time.monotonic() + PATIENCE
        while f"bulkweir_received_requests_total {WRITERS}\n" not in send(admin, "GET", "/metrics"):
            assert time.monotonic() < deadline, "the writes did not arrive"
            time.sleep(0.01)
        recorder.released.set()
        for each in writes:
            each.result()
    for call in FORWARDED:
        send(address, *call)


def record(binary: str, service: str, flags: tuple[str, ...]) -> list[Call]:
    recorder = Recorder()
    threading.Thread(target=recorder.serve_forever, daemon=True).start()
    # The whole environment, so that the chain finds nothing of this machine's.
    variables = {
        "AWS_ACCESS_KEY_ID": KEYS.access_key,
        "AWS_SECRET_ACCESS_KEY": KEYS.secret_key,
        "AWS_SESSION_TOKEN": KEYS.token,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [binary, "serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0", *flags]
    command += [f"--upstream=http://127.0.0.1:{recorder.server_port}", "--max-in-flight=1"]
    command += [f"--aws-service={service}", "--lend-credentials"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            assert proxy.stderr
            line = proxy.stderr.readline()
            ready = re.search(r"listen=(\S+) admin=(\S+)", line)
            assert ready, line
            drive(ready[1], ready[2], recorder)
        finally:
            proxy.kill()
            recorder.shutdown()
    return recorder.calls


def verify(binary: str, service: str, *flags: str) -> None:
    calls = record(binary, service, flags)
    for call in calls:
        assert is_rightly_signed(call, service), f"{call.method} {call.target}\n{call.headers}"
    assert {call.target for call in calls} >= {target for _, target, _ in FORWARDED}
    merged = [call for call in calls if "/_bulk" in call.target and len(call.actions()) > 1]
    assert merged, "no batch was merged"
    assert bool(merged[0].headers["Content-Encoding"]) == ("--upstream-gzip" in flags)
    assert not is_rightly_signed(replace(merged[0], body=merged[0].body + b"\n"), service)
    assert not is_rightly_signed(replace(merged[0], target="/other/_bulk"), service)
    print(f"{service}: botocore agrees on {len(calls)} calls, {len(merged)} of them merged batches")


if __name__ == "__main__":
    verify(sys.argv[1], "es")
    verify(sys.argv[1], "aoss", "--upstream-gzip", "--upstream-host=abc.eu-west-1.aoss.example")
