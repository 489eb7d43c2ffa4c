"""HTTP servers that answer the few calls which `attach` makes."""

import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from hybridkv.probe.facts import EngineFacts
from hybridkv.probe.protocol import ROUTE, TOKEN_HEADER, ProbeReply

TOKEN = "the-probes-token"


def facts(role, engine_id=None, **changes):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "engine_id": engine_id or role}
    fields = {"model": "org/m", "served_model_names": ["m"], "vllm": "0.35.0", "device": "cuda"}
    fields |= {"kernels": "vllm", "tp": 1, "flags": [], "transfer": transfer}
    fields |= {"dtype": "float32", "max_model_len": 100, "max_batched_tokens": 100}
    fields |= {"vocab_size": 300, "draft_tokens": 0}
    switches = ("prefix_caching", "async_scheduling", "has_experts", "is_quantized")
    return EngineFacts(**dict.fromkeys(switches, False) | fields | changes)


@contextmanager
def stand_in(probe=None, models=("m",), key=None, certificate=None, junk=False):
    """Gives its URL. With no `models` it is the probe's own port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if key and self.headers["Authorization"] != f"Bearer {key}":
                self.reply(401)
            elif self.path == "/v1/models" and models:
                self.reply(200, json.dumps({"data": [{"id": name} for name in models]}).encode())
            elif self.path == "/version" and models:
                self.reply(200, b'{"version": "0.34.1"}')
            else:
                self.reply(404)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if junk:
                self.reply(200, b"<html>")
            elif probe is None or self.path != ROUTE:
                self.reply(404)
            elif self.headers[TOKEN_HEADER] != TOKEN:
                self.reply(403)
            else:
                answer = ProbeReply(msgspec.Raw(msgspec.msgpack.encode(probe)))
                self.reply(200, msgspec.msgpack.encode([msgspec.msgpack.encode(answer)]))

        def reply(self, status, body=b""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
