"""An HTTP server on loopback that answers doctor as an engine with the probe does."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from hybridkv.probe.protocol import ROUTE, TOKEN_HEADER, ProbeReply
from hybridkv.transfer_config import named_connector
from tests.client import stand_ins

TOKEN = "the-probe-token"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        given = self.server.given
        self.rfile.read(int(self.headers.get("content-length", 0)))
        status, body = 404, {}
        if self.path == "/health":
            status = given["health"]
        elif self.path == ROUTE and given["probe"]:
            status, body = (200, facts(given)) if self.headers[TOKEN_HEADER] == TOKEN else (403, {})
        elif self.path == "/version":
            status, body = 200, {"version": given["vllm"]}
        elif self.path.startswith("/v1/") and given["model"]:
            if given["key"] and self.headers["authorization"] != f"Bearer {given['key']}":
                status = 401
            elif self.path == "/v1/models":
                status, body = 200, {"data": [{"id": given["model"]}]}
            else:
                choices = [{"token_ids": [1]}]
                status, body = 200, {"choices": choices, "kv_transfer_params": given["ticket"]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_POST = do_GET


def facts(given):
    role = {"kv_role": "kv_producer" if given["role"] == "prefill" else "kv_consumer"}
    described = stand_ins.facts(
        role["kv_role"],
        model=given.get("path", "m"),
        served_model_names=["m"],
        vllm=given["vllm"],
        device="cpu",
        kernels="torch",
        tp=given.get("tp", 1),
        flags=["--dtype", given["dtype"], "--kv-cache-dtype", given.get("cache", "auto")],
        drafts_from_hidden_states=given.get("drafts", False),
        transfer=named_connector(given["connector"]) | role if given["connector"] else {},
    )
    answer = ProbeReply(msgspec.Raw(msgspec.msgpack.encode(described)))
    return msgspec.msgpack.encode([msgspec.msgpack.encode(answer)])


@contextmanager
def engine(role, host="127.0.0.1", tls=None, **given):
    with (
        socket.create_server(("127.0.0.1", 0)) as side_channel,
        ThreadingHTTPServer((host, 0), Handler) as server,
    ):
        ticket = {"remote_host": "127.0.0.1", "remote_port": side_channel.getsockname()[1]}
        server.given = {"role": role, "ticket": ticket, "health": 200, "probe": True, "key": None}
        server.given |= {"model": "m", "vllm": "0.35.0", "connector": "bundled", "dtype": "float32"}
        server.given |= given
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://{host}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def closed_port():
    """Held, so that nothing else can listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def outcome(report):
    """The verdict, and each finding's check and code. Every finding must say what to do."""
    assert all(finding.hint for finding in report.findings)
    failed = {check.name for check in report.checks if check.status == "fail"}
    assert failed == {f.where["check"] for f in report.findings if f.severity == "error"}
    return report.verdict, *(f"{f.where['check']}: {f.code}" for f in report.findings)
