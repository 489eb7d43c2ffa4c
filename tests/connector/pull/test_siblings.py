"""P keeps only the leases whose tickets can reach D. The scheduler's half runs with no engine."""

from types import SimpleNamespace

import pytest

from hybridkv.connector.control import wire
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.metadata import SchedulerMetadata
from hybridkv.connector.pull.prefill import PrefillSide
from hybridkv.connector.settings import Settings
from hybridkv.connector.tally import Tally

TOKENS = 5
ROUTER_ID = f"___prefill_addr_127.0.0.1:1___decode_addr_127.0.0.1:2_{'3' * 32}"


class Scheduler:
    def __init__(self, server):
        self.server, self.side = server, PrefillSide(server, [], Tally(), lambda _: "weights")
        self.held = set()

    def add(self, request_id, output_kind="FINAL_ONLY"):
        request = SimpleNamespace(
            request_id=request_id,
            num_prompt_tokens=TOKENS,
            num_computed_tokens=0,
            sampling_params=SimpleNamespace(output_kind=SimpleNamespace(name=output_kind)),
        )
        self.side.add(request, "identity")
        return request

    def step(self, *requests):
        orders = SchedulerMetadata()
        self.side.step({it.request_id: TOKENS for it in requests}, lambda _: [], orders)
        for request in requests:
            request.num_computed_tokens = TOKENS
        self.held -= set(orders.frees)

    def finish(self, request):
        is_leased, params = self.side.finish(request, [], completed=True)
        if is_leased:
            self.held.add(request.request_id)
        return params

    def run(self, *request_ids, **options):
        requests = [self.add(request_id, **options) for request_id in request_ids]
        self.step(*requests)
        replies = [self.finish(request) for request in requests]
        self.step()
        return replies

    def claim(self, params):
        self.server.answer(wire.Claim(self.server.engine_id, params["remote_lease"], "reader"))


@pytest.fixture
def p():
    server = LeaseServer(Settings(), wire.Engine({}, True, []))
    yield Scheduler(server)
    server.close()


def test_a_list_leases_its_first_prompt_alone(p):
    first, *others = p.run(*(f"cmpl-key-{n}-0123abc{n}" for n in range(3)))
    assert p.held == {"cmpl-key-0-0123abc0"}
    assert [it["remote_num_tokens"] for it in others] == [0, 0]
    p.claim(first)


def test_choices_keep_the_lease_of_the_last_to_finish(p):
    *_, last = p.run(*(f"{n}_chatcmpl-key-0123abcd" for n in (2, 0, 1)))
    assert p.held == {"1_chatcmpl-key-0123abcd"}
    p.claim(last)


def test_a_batch_from_the_router_leases_nothing(p):
    p.run(*(f"chatcmpl-{ROUTER_ID}_{n}-0123abcd" for n in range(2)))
    assert p.held == set()


@pytest.mark.parametrize(
    ("request_ids", "output_kind"),
    [
        (["cmpl-key-0-0123abcd", "cmpl-key-1-4567abcd"], "DELTA"),
        (["0_chatcmpl-key-0123abcd", "1_chatcmpl-key-0123abcd"], "DELTA"),
        (["0_chatcmpl-reused-0123abcd", "0_chatcmpl-reused-4567abcd"], "FINAL_ONLY"),
        (["chatcmpl-job_1-0123abcd", "chatcmpl-job_2-4567abcd"], "FINAL_ONLY"),
        ([f"chatcmpl-{ROUTER_ID}-0123abcd", "resp_1_0-0123abcd"], "FINAL_ONLY"),
    ],
)
def test_a_ticket_that_can_reach_d_keeps_its_lease(p, request_ids, output_kind):
    p.run(*request_ids, output_kind=output_kind)
    assert p.held == set(request_ids)


@pytest.mark.parametrize("form", ["cmpl-key-{}", "chatcmpl-key_{}", "{}_chatcmpl-key"])
def test_a_sibling_that_finds_no_room_gets_the_blocks_of_the_first(p, form):
    first, second = (f"{form.format(n)}-0123abcd" for n in range(2))
    p.run(first, "cmpl-other-0-0123abcd")
    p.add(second)
    p.step()
    assert p.held == {"cmpl-other-0-0123abcd"}


def test_a_sibling_that_is_running_takes_no_lease_away(p):
    p.run("cmpl-key-0-0123abcd")
    p.add("cmpl-key-2-0123abcd")
    p.step(p.add("cmpl-key-1-0123abcd"))
    p.step()
    assert p.held == {"cmpl-key-0-0123abcd"}


def test_a_lease_that_is_being_read_is_never_given_up(p):
    p.claim(*p.run("cmpl-reused-0-0123abcd"))
    p.add("cmpl-reused-0-4567abcd")
    p.step()
    assert p.held == {"cmpl-reused-0-0123abcd"}
