"""The legs that `hand_over` sends, as a stand-in for P sees them."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.handoff import hand_over
from hybridkv.errors import EngineError
from hybridkv.transfer_config import BOOTSTRAP_PORT_VARIABLE, named_connector

PATIENCE = 20
ADDRESS = {"remote_engine_id": "p", "remote_host": "h", "remote_port": 1, "tp_size": 2}
PUSHED = {"transfer_mode": "push", "remote_block_ids": [[7]], **ADDRESS}


@contextmanager
def serving(answer):
    """`answer` takes a request's body and headers, and gives the reply, or None for an error."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(json.loads(body or "{}"), self.headers)
            self.send_response(200 if reply is not None else 400)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextmanager
def prefill_engine(answer, transfer=None, **client):
    with serving(answer) as port:
        url = f"http://127.0.0.1:{port}"
        endpoint = Endpoint(name="prefill", url=url, api_key="key", transfer=transfer or {})
        deployment = Deployment({"prefill": endpoint}, "model", None)
        with closing(EngineClient(deployment, "prefill", PATIENCE, **client)) as engine:
            yield engine


def reply(params):
    return {"choices": [{"token_ids": [1]}], "kv_transfer_params": params}


def ticket_for(prefill, request_id="id"):
    return hand_over(prefill, [1, 2], {"request_id": request_id}, lambda ticket: ticket)


def test_a_ticket_to_pull_with_reaches_decode_unchanged():
    tickets = iter([{"lease": 1}, {"lease": 2}])
    with prefill_engine(lambda *_: reply(next(tickets))) as prefill:
        assert [ticket_for(prefill), ticket_for(prefill)] == [{"lease": 1}, {"lease": 2}]


def test_once_prefill_is_known_to_push_both_legs_run_at_once():
    both_legs = threading.Barrier(2, timeout=PATIENCE)

    def answer(body, _):
        if body["request_id"] == "second":
            both_legs.wait()
        return reply(PUSHED)

    def decode_leg(ticket):
        both_legs.wait()
        return ticket

    expected = {"do_remote_prefill": True, "do_remote_decode": False, **ADDRESS}
    with prefill_engine(answer) as prefill:
        assert ticket_for(prefill, "first") == expected | {"remote_request_id": "first"}
        ticket = hand_over(prefill, [1, 2], {"request_id": "second"}, decode_leg)
    assert ticket == expected | {"remote_request_id": "second"}


def test_both_legs_of_a_nixl_push_share_a_new_transfer_id():
    asked = []

    def answer(body, _):
        assert body["kv_transfer_params"]["do_remote_decode"]
        asked.append(body["kv_transfer_params"]["transfer_id"])
        return reply(PUSHED)

    with prefill_engine(answer, named_connector("nixl-push+offload")) as prefill:
        tickets = [ticket_for(prefill), ticket_for(prefill)]
    assert [ticket["transfer_id"] for ticket in tickets] == asked
    assert len(set(asked)) == 2


def test_a_failed_push_is_raised_while_decode_still_waits_and_its_address_is_forgotten():
    replies = iter([reply(PUSHED), None, reply(PUSHED | {"remote_engine_id": "restarted"})])
    released, returned = threading.Event(), threading.Event()

    def decode_leg(_):
        released.wait(PATIENCE)
        returned.set()

    with prefill_engine(lambda *_: next(replies)) as prefill:
        ticket_for(prefill)
        with pytest.raises(RequestFailed):
            hand_over(prefill, [1, 2], {"request_id": "id"}, decode_leg)
        assert not returned.is_set()
        released.set()
        assert ticket_for(prefill)["remote_engine_id"] == "restarted"


@pytest.mark.parametrize("port_from", ["the engine", "the environment"])
def test_mooncake_gets_a_new_transfer_id_and_its_replicas_engine_id(port_from, monkeypatch):
    asked, keys = [], []

    def answer(body, _):
        asked.append(body["kv_transfer_params"]["transfer_id"])
        return reply(None)

    def ranks(_, headers):
        keys.append(headers["Authorization"])
        return {"0": {"engine_id": "zero"}, "1": {"engine_id": "one"}}

    with serving(ranks) as port:
        transfer = named_connector("mooncake+offload")
        if port_from == "the engine":
            transfer["bootstrap_port"] = port
        else:
            monkeypatch.setenv(BOOTSTRAP_PORT_VARIABLE, str(port))
        with prefill_engine(answer, transfer, replica=1) as prefill:
            tickets = [ticket_for(prefill), ticket_for(prefill)]
    assert [ticket["transfer_id"] for ticket in tickets] == asked
    assert len(set(asked)) == 2
    assert tickets[0]["remote_engine_id"] == "one"
    assert tickets[0]["remote_bootstrap_addr"] == f"http://127.0.0.1:{port}"
    assert set(keys) == {None}


@pytest.mark.parametrize("ranks", [None, {}, [], {"0": 1}])
def test_a_bootstrap_server_that_does_not_know_the_engine_is_named(ranks):
    with serving(lambda *_: ranks) as port:
        transfer = named_connector("mooncake") | {"bootstrap_port": port}
        with (
            prefill_engine(lambda *_: reply(None), transfer) as prefill,
            pytest.raises(EngineError, match=f"bootstrap server at http://127.0.0.1:{port}"),
        ):
            ticket_for(prefill)
