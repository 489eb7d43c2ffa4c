"""A load starts in the step in which its request arrives, and still reads nothing unleased."""

import threading
from types import SimpleNamespace as Bag

import msgspec
import pytest

from hybridkv.connector.control.lease_client import LeaseClient
from hybridkv.connector.control.metadata import LoadOrder, LoadReport, SchedulerMetadata
from hybridkv.connector.control.ticket import to_params
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.pull import decode as decode_module
from hybridkv.connector.pull.decode import DecodeSide
from hybridkv.connector.tally import Tally
from tests.connector.caches import Shape
from tests.connector.waiting import until
from tests.connector.workers import END, Decode, Prefill


def early_load(decode, ticket):
    decode.memory.segments[0].fill_(255)
    decode.loader.start(LoadOrder("request", ticket, 0, decode.table, "reader"))
    return until(lambda: decode.loader.reports).popleft()


def test_a_rank_claims_the_lease_itself(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    assert early_load(decode, prefill.ticket).failure is None
    assert decode.holds_exactly(prefill)
    assert "reader" in prefill.lease_server._table.find(prefill.ticket.remote_lease).readers


def test_a_forged_ticket_reads_nothing_and_fails(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape(), digest=False)
    blocks = [ids[::-1] for ids in prefill.ticket.remote_block_ids]
    report = early_load(decode, msgspec.structs.replace(prefill.ticket, remote_block_ids=blocks))
    assert (report.failure.cause, report.num_bytes) == (Cause.NOT_LEASED, 0)
    assert not report.is_taken_back


def test_a_lease_that_ended_before_the_claim_is_recomputed_and_a_later_end_is_not(stack):
    prefill, decode = Prefill(stack, Shape()), Decode(stack, Shape())
    prefill.lease_server._table.expire(prefill.ticket.remote_lease)
    prefill.lease_server.reap()
    early, late = early_load(decode, prefill.ticket), decode.load(prefill.ticket)
    assert early.failure.cause is late.failure.cause is Cause.LEASE_EXPIRED
    assert early.is_taken_back and not late.is_taken_back


class Scheduler:
    def __init__(self, stack, prefill):
        self.freed, self.prefill = [], prefill
        manager = Bag(
            enable_caching=False,
            block_pool=None,
            free=self.freed.append,
            coordinator=Bag(single_type_managers=[]),
        )
        client = LeaseClient(5)
        stack.callback(client.close)
        self.side = DecodeSide(
            client, [], manager, Tally(), str, own_tokens=1, hit_unit=16, recompute=False
        )

    def add(self, name):
        request = Bag(
            request_id=name,
            num_prompt_tokens=END + 1,
            num_computed_tokens=END,
            kv_transfer_params=to_params(self.prefill.ticket),
            skip_reading_external_kv=False,
            is_finished=lambda: False,
        )
        self.side.add(request, "identity")
        return request

    def allocate(self, request):
        self.side.allocated(request, Bag(blocks=[], get_block_ids=list), END)
        self.side.step(orders := SchedulerMetadata())
        return orders.loads[0]


@pytest.fixture
def scheduler(stack, monkeypatch):
    monkeypatch.setattr(decode_module, "check_weights", lambda *_: None)
    return Scheduler(stack, Prefill(stack, Shape()))


def test_only_a_p_that_answers_is_counted_on(scheduler, monkeypatch):
    side, server = scheduler.side, scheduler.prefill.lease_server
    thawed, claim = threading.Event(), server._claim
    monkeypatch.setattr(server, "_claim", lambda it: thawed.wait(30) and claim(it))
    first = scheduler.add("first")
    assert side.tokens_to_load(first, 0) is None
    thawed.set()
    assert until(lambda: side.tokens_to_load(first, 0)) == END
    assert scheduler.allocate(first).unanswered_reader is None

    until(lambda: not side.lease_client._asked_at)
    thawed.clear()
    monkeypatch.setattr("hybridkv.connector.control.lease_client._PROMPT_SECONDS", 60)
    second = scheduler.add("second")
    assert side.tokens_to_load(second, 0) == END
    assert scheduler.allocate(second).unanswered_reader
    monkeypatch.setattr("hybridkv.connector.control.lease_client._PROMPT_SECONDS", 0.01)
    third = scheduler.add("third")
    until(lambda: side.tokens_to_load(third, 0) is None)
    thawed.set()


def test_blocks_of_a_load_that_is_taken_back_are_never_used(scheduler):
    request = scheduler.add("request")
    scheduler.allocate(request)
    report = LoadReport("request", LoadFailure(Cause.LEASE_SPENT, ""), is_taken_back=True)
    scheduler.side.update([report], [], ["request"])
    assert (request.num_computed_tokens, scheduler.freed) == (0, [request])
    assert scheduler.side.tokens_to_load(request, 0) == 0


@pytest.mark.parametrize(("label", "is_kept"), [("old", True), ("new", False), ("", False)])
def test_a_load_is_taken_back_if_ds_weights_change_meanwhile(stack, label, is_kept):
    prefill = Prefill(stack, Shape())
    prefill.ticket = msgspec.structs.replace(prefill.ticket, remote_weights="old")
    scheduler = Scheduler(stack, prefill)
    scheduler.allocate(request := scheduler.add("request"))
    scheduler.side._label_of = lambda _: label
    scheduler.side.update([LoadReport("request")], [], ["request"])
    assert (request.num_computed_tokens, scheduler.freed) == (
        (END, []) if is_kept else (0, [request])
    )
