"""Plays `vllm serve` or `vllm-router` for the supervision tests. STAND_IN picks a misbehaviour."""

import json
import os
import signal
import socket
import sys
import time

from setproctitle import setproctitle

behaviour = os.environ.get("STAND_IN", "")
seen = json.dumps({"argv": sys.argv, "env": dict(os.environ), "started": time.time()}).encode()

if behaviour == "refuse-flag" or "--bogus" in sys.argv:
    print("vllm: error: unrecognized arguments: --bogus", file=sys.stderr)
    sys.exit(2)
if behaviour == "crash":
    raise ValueError("no room for the cache")
if behaviour == "hang":
    time.sleep(60)

if "serve" in sys.argv:
    titled, titled_writer = os.pipe()
    if os.fork() == 0:
        # Like a real engine core, it does not notice the death of its server.
        setproctitle("VLLM::EngineCore")
        os.write(titled_writer, b".")
        signal.pause()
    os.read(titled, 1)
    print("INFO 01-01 00:00:00 [model_runner.py:1] Loading model from scratch...", flush=True)

port = int(sys.argv[sys.argv.index("--port") + 1])
with socket.create_server(("127.0.0.1", port)) as server:
    while True:
        connection, _ = server.accept()
        with connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + seen)
