"""The scheduler's half on P in push mode: tell the workers what each step makes final."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hybridkv.connector.control.metadata import PushOrder, SchedulerMetadata
from hybridkv.connector.control.names import name_of
from hybridkv.connector.control.ticket import to_params
from hybridkv.connector.failures import Cause
from hybridkv.connector.layout.addresses import BlockTable, Group
from hybridkv.connector.pull.prefill import PrefillSide
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.push.streams import Stream
from hybridkv.connector.tally import Tally

if TYPE_CHECKING:
    from vllm.v1.request import Request

_NOTHING = Cause.LEASE_SPENT, "P hands over nothing for this request"
_UPDATED = Cause.OTHER_WEIGHTS, "P's weights or adapter changed during the prefill"


@dataclass
class _Push:
    stream: Stream
    preemptions: int = 0
    last: PushOrder | None = None


class PushPrefillSide(PrefillSide):
    lease_server: PushServer

    def __init__(
        self,
        push_server: PushServer,
        groups: Sequence[Group],
        tally: Tally,
        label_of: Callable[["Request"], str],
        lag: int,
    ) -> None:
        """A drafter computes the last `lag` tokens of a chunk again with the next one."""
        super().__init__(push_server, groups, tally, label_of)
        self._lag = lag
        # An entry stays until the request's blocks are freed.
        self._pushes: dict[str, _Push] = {}
        self._orders: list[PushOrder] = []
        self._ended: list[str] = []

    def add(self, request: "Request", identity: str) -> None:
        super().add(request, identity)
        stream = self.lease_server.open(request.request_id, identity, request.num_prompt_tokens)
        self._pushes[request.request_id] = _Push(stream)

    def _name_in_shared_reply(self, request: "Request") -> None:
        """D finds each sibling's stream by itself, so none depends on the reply."""

    def decline(self, request: "Request", identity: str) -> None:
        """Ends the stream at once, since D's leg may be waiting and never sees P's reply."""
        self.lease_server.end(self.lease_server.open(request.request_id, identity, 0), *_NOTHING)

    def publish_sums(self, sums: Mapping[str, bytes]) -> None:
        self.lease_server.publish_sums(sums)

    def step(
        self,
        scheduled: Mapping[str, int],
        table_of: Callable[[str], BlockTable],
        orders: SchedulerMetadata,
    ) -> None:
        super().step(scheduled, table_of, orders)
        for request_id in scheduled.keys() & self._pushes.keys():
            if request_id not in self._prefills:
                self._end(request_id, *_NOTHING)
                continue
            push, request = self._pushes[request_id], self._prefills[request_id].request
            if not push.stream.progress:
                push.stream.weights = self._label_of(request)
            # What is computed again need not have the same bits, so all of it is sent again.
            again = push.preemptions != request.num_preemptions
            push.preemptions = request.num_preemptions
            stop = request.num_computed_tokens + scheduled[request_id]
            end = push.stream.num_tokens
            final = end if stop >= end else max(stop - self._lag, 0)
            self._order(push, again, final, self._live(request, table_of(request_id)))
        for request_id in orders.frees:
            self._ended.append(self._pushes.pop(request_id).stream.id)
        orders.pushes, self._orders = self._orders, []
        orders.ended_streams, self._ended = self._ended, []

    def _order(self, push: _Push, again: bool, final: int, blocks: list[list[int]]) -> None:
        push_server, stream = self.lease_server, push.stream
        attempt = stream.attempt + again
        push.last = PushOrder(
            push_server.address,
            push_server.secret,
            stream.id,
            attempt,
            final,
            stream.num_tokens,
            blocks,
        )
        self._orders.append(push.last)
        push_server.advance(stream, attempt)

    def _end(self, request_id: str, cause: Cause, reason: str) -> None:
        if push := self._pushes.pop(request_id, None):
            self.lease_server.end(push.stream, cause, reason)
            self._ended.append(push.stream.id)

    def finish(
        self, request: "Request", table: BlockTable, completed: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        request_id, push_server = request.request_id, self.lease_server
        leased, ticket = super().finish(request, table, completed)
        if leased and ticket:
            push, blocks = self._pushes[request_id], ticket["remote_block_ids"]
            end = push.stream.num_tokens
            if push.last is None or (push.last.final, push.last.blocks) != (end, blocks):
                self._order(push, True, end, blocks)
            if ticket["remote_weights"] != push.stream.weights:
                # D has accepted the label that the stream began with.
                push_server.end(push.stream, *_UPDATED)
            push_server.finish(push.stream, ticket["remote_lease"])
        elif completed:
            self._end(request_id, *_NOTHING)
        else:
            self._end(request_id, Cause.ABORTED, "the request was aborted on P, or failed there")
        if not completed:
            return False, None
        # vllm-router keeps the mode and P's address, and from then on sends both legs at once.
        return leased, to_params(None) | {
            "transfer_mode": "push",
            "remote_engine_id": push_server.engine_id,
            "remote_host": push_server.address[0],
            "remote_port": push_server.address[1],
            "remote_request_id": name_of(request_id).key,
            "remote_num_tokens": request.num_prompt_tokens if leased else 0,
        }
