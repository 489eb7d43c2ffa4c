"""Both ways in, over real sockets. A thread with an input queue stands for the engine core."""

import queue
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridkv.errors import EngineError, UsageError
from hybridkv.probe import port as own_port
from hybridkv.probe.core import serve
from hybridkv.probe.guard import Refusal, guard
from hybridkv.probe.protocol import MAX_CALL_BYTES, ROUTE, TOKEN_HEADER, read_answers
from hybridkv.probe.route import CALLS, ProbeRoute
from hybridkv.probe.settings import HOST_VARIABLE, PORT_VARIABLE, TOKEN_VARIABLE
from tests.probe.fuzzing import near

TOKEN = "the-secret-token"
SIGNED = {TOKEN_HEADER: TOKEN}
DESCRIBE = b'{"type":"Describe"}'


class Core:
    def __init__(self):
        self.input_queue, self.calls, self.inputs = queue.Queue(), [], []
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=1))
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        while request := self.input_queue.get():
            self._handle_client_request(*request)

    def _handle_client_request(self, kind, request):
        if kind != "wake up":
            self.inputs.append(request)

    def collective_rpc(self, method, args):
        self.calls.append(args[0])
        if "explode" in args[0]:
            raise RuntimeError("Executor failed.")
        return [b"answer"]


class InApiServer(own_port.OwnPort):
    async def __call__(self, scope, receive, send):
        cores = SimpleNamespace(call_utility_all_async=lambda _, *call: self._ask(*call))
        state = SimpleNamespace(engine_client=SimpleNamespace(engine_core=cores))
        app = ProbeRoute(super().__call__)
        await app(scope | {"app": SimpleNamespace(state=state)}, receive, send)


@pytest.fixture(scope="module", params=[own_port.OwnPort, InApiServer])
def served(request):
    core, listener = Core(), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    server = request.param(core, ("wake up", None)).start(listener)
    options = {"base_url": f"http://127.0.0.1:{address[1]}", "trust_env": False, "verify": False}
    with httpx.Client(**options, timeout=60) as http, pytest.MonkeyPatch.context() as patch:
        # Every route's call goes to the stand-in's workers.
        patch.setattr(own_port, "serve", lambda core, _, call: serve(core, ROUTE, call))
        yield SimpleNamespace(core=core, http=http, address=address)
    server.should_exit = True
    core.input_queue.put(None)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    # As a Secret that was made from a file has it.
    monkeypatch.setenv(TOKEN_VARIABLE, f"{TOKEN}\n")


def test_a_call_reaches_the_core_and_other_inputs_still_do(served):
    served.core.input_queue.put(("add", "a request"))
    response = served.http.post(ROUTE, content=DESCRIBE, headers=SIGNED)
    assert msgspec.msgpack.decode(response.content) == [b"answer"]
    assert served.core.inputs == ["a request"]
    assert served.http.get("/v1/models", headers=SIGNED).status_code == 404


def test_every_route_refuses_a_missing_or_wrong_token(served, monkeypatch, caplog):
    caplog.set_level("DEBUG", "uvicorn")
    served.core.calls.clear()
    wrong = [{}, *({TOKEN_HEADER: t} for t in ("", TOKEN[:-1], TOKEN + "x", b"\xff\xfe"))]
    for route in CALLS:
        for headers in wrong:
            response = served.http.post(route, content=DESCRIBE, headers=headers)
            assert (response.status_code, TOKEN in response.text) == (403, False)
        assert served.http.get(route, headers=SIGNED).status_code == 405
    monkeypatch.setenv(TOKEN_VARIABLE, "")
    assert {served.http.post(r, headers=wrong[1]).status_code for r in CALLS} == {403}
    assert served.core.calls == []
    assert "403" in caplog.text and TOKEN[:-1] not in caplog.text


@pytest.mark.parametrize(
    "rest",
    [
        f"Content-Length: {MAX_CALL_BYTES + 1}\r\n\r\n",
        f"Transfer-Encoding: chunked\r\n\r\nffffffff\r\n{' ' * (MAX_CALL_BYTES + 1)}",
    ],
    ids=["declared", "streamed"],
)
def test_a_call_over_the_limit_is_refused_before_its_end(served, rest):
    with socket.create_connection(served.address, timeout=60) as connection:
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: probe\r\n{TOKEN_HEADER}: {TOKEN}\r\n"
        connection.sendall((head + rest).encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_call_at_the_limit_is_served(served):
    body = DESCRIBE.ljust(MAX_CALL_BYTES)
    assert served.http.post(ROUTE, content=body, headers=SIGNED).status_code == 200


@settings(max_examples=15)
@given(data=st.data(), route=st.sampled_from(list(CALLS)))
def test_only_a_valid_call_reaches_the_core(served, data, route):
    served.core.calls.clear()
    response = served.http.post(route, content=data.draw(near(CALLS[route])), headers=SIGNED)
    assert (response.status_code, len(served.core.calls)) in ((200, 1), (400, 0))
    for call in served.core.calls:
        msgspec.json.decode(call, type=CALLS[route])


def test_an_error_in_the_core_does_not_end_its_loop(served, caplog):
    explode = b'{"type":"GetTrace","tag":"explode"}'
    response = served.http.post(ROUTE, content=explode, headers=SIGNED)
    with pytest.raises(EngineError, match="refused: RuntimeError: Executor failed"):
        read_answers(response.content, None, "decode")
    assert served.http.post(ROUTE, content=DESCRIBE, headers=SIGNED).status_code == 200
    assert TOKEN not in caplog.text


def test_connections_are_bounded(served, monkeypatch):
    monkeypatch.setattr(own_port, "MAX_CONNECTIONS", 0)
    with socket.create_connection(served.address, timeout=60) as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize("sent", [b"", b"POST /"])
def test_a_connection_without_a_whole_call_is_closed(served, monkeypatch, sent):
    monkeypatch.setattr(own_port, "IDLE_SECONDS", 0.02)
    with socket.create_connection(served.address, 60) as connection, suppress(ConnectionError):
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_the_port_is_off_unless_asked_for_and_then_on_loopback(monkeypatch):
    monkeypatch.delenv(PORT_VARIABLE, raising=False)
    monkeypatch.delenv(HOST_VARIABLE, raising=False)
    assert own_port.listen(0) is None
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv(PORT_VARIABLE, str(port - 3))
        with pytest.raises(UsageError, match=rf"cannot listen on 127\.0\.0\.1, port {port}"):
            own_port.listen(3)
    with own_port.listen(3) as listener:
        assert listener.getsockname() == ("127.0.0.1", port)
    monkeypatch.delenv(TOKEN_VARIABLE)
    with pytest.raises(UsageError, match=f"{TOKEN_VARIABLE} is not"):
        own_port.listen(3)


def test_a_vllm_that_lacks_what_the_port_needs_costs_the_port_alone(monkeypatch, caplog):
    def refuse(feature):
        raise Refusal(f"{feature} needs internals")

    monkeypatch.setattr(own_port, "refuse_unless_supported", refuse)
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(own_port, "listen", lambda replica: listener)
    own_port.serve_own_port(SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_index=0)))
    assert (guard.problem, listener.fileno()) == (None, -1)
    assert "probe-port needs internals" in caplog.text


@pytest.mark.parametrize("value", ["0", "65536", "tcp://probe:9400", "-1"])
def test_a_bad_port_is_named(monkeypatch, value):
    monkeypatch.setenv(PORT_VARIABLE, value)
    with pytest.raises(UsageError, match=f"{PORT_VARIABLE} must be from 1"):
        own_port.listen(0)
