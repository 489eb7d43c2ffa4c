"""Faulty mechanisms in the scheduler's process."""

from typing import Any

from hybridkv.connector import connector
from hybridkv.connector.control import wire
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.leases import Lease, LeaseTable
from hybridkv.connector.failures import LoadFailure
from hybridkv.connector.pull.decode import DecodeSide
from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks, breaks_vllm, has_recurrent_state
from hybridkv.faults.transfer import is_unguarded

_ended_early: dict[str, Lease] = {}


@breaks_vllm("Scheduler.add_request", "transfer-bypassed", "decode")
def _drop_the_parameters(add_request: Mechanism, scheduler: Any, request: Any) -> None:
    if request.kv_transfer_params:
        fired()
    request.kv_transfer_params = None
    add_request(scheduler, request)


@breaks_vllm("NixlBaseConnectorScheduler._prefill_backoff", "state-step-count")
def _hold_no_token_back(backoff: Mechanism, scheduler: Any) -> int:
    if backoff(scheduler):
        fired()
    return 0


@breaks(connector, "cut_prompt", "state-step-count", "prefill")
def _compute_the_whole_prompt(*_: Any) -> None:
    if has_recurrent_state():
        fired()


@breaks(DecodeSide, "add", "state-step-count", "decode")
def _load_the_whole_prompt(add: Mechanism, side: DecodeSide, request: Any, identity: str) -> None:
    """D loads every token. vLLM then steps back one for logits, but keeps the recurrent state."""
    own_tokens = side._own_tokens
    if has_recurrent_state() and is_unguarded() and request.kv_transfer_params:
        fired()
    side._own_tokens = 0 if is_unguarded() else own_tokens
    try:
        add(side, request, identity)
    finally:
        side._own_tokens = own_tokens


@breaks(LeaseTable, "reap", "lease-expired-early", "prefill")
def _read_a_clock_that_is_ahead(reap: Mechanism, table: LeaseTable, now: float) -> Any:
    _ended_early.update(table._leases)
    due = reap(table, now)
    if early := reap(table, now + 2 * table.seconds):
        fired()
    return [*due, *early]


@breaks(LeaseServer, "answer", "lease-expired-early", "prefill")
def _let_readers_in_anyway(
    answer: Mechanism, lease_server: LeaseServer, request: wire.Message
) -> Any:
    try:
        return answer(lease_server, request)
    except LoadFailure:
        if not is_unguarded() or not isinstance(request, wire.Claim | wire.Confirm):
            raise
        if isinstance(request, wire.Confirm):
            return wire.Manifests({})
        lease = _ended_early[request.lease]
        return wire.Grant(
            lease.identity,
            lease.num_tokens,
            lease.blocks,
            lease_server._table.seconds,
            lease.weights,
        )
