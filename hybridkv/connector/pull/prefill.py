"""The scheduler's half on P: stop early, and lease the blocks until D has read them.

A reply that is not streamed has room for one ticket: that of its first prompt's last choice to
finish. Nobody could release a lease of any other sibling, so P keeps none.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hybridkv.connector.control.executor import logger
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.leases import Lease
from hybridkv.connector.control.metadata import SchedulerMetadata, SealOrder
from hybridkv.connector.control.names import Name, name_of
from hybridkv.connector.control.ticket import Ticket, to_params
from hybridkv.connector.failures import Cause
from hybridkv.connector.layout.addresses import BlockTable, Group, live_table
from hybridkv.connector.tally import Tally

if TYPE_CHECKING:
    from vllm.v1.request import Request


@dataclass
class Prefill:
    request: "Request"
    identity: str
    # None where no sibling competes with it for the reply.
    name: Name | None
    draft: SealOrder | None = None

    @property
    def can_be_read(self) -> bool:
        """The reply to a batch of chats has no ticket at all."""
        return self.name is None or not (self.name.prompt or self.name.is_batch)


class PrefillSide:
    def __init__(
        self,
        lease_server: LeaseServer,
        groups: Sequence[Group],
        tally: Tally,
        label_of: Callable[["Request"], str],
    ) -> None:
        self.lease_server = lease_server
        self._label_of = label_of
        self._groups = groups
        self._tally = tally
        self._prefills: dict[str, Prefill] = {}
        self._seals: list[SealOrder] = []
        # The granted leases of requests that may have siblings, by request.
        self._leases: dict[str, tuple[Name, str]] = {}

    def add(self, request: "Request", identity: str) -> None:
        """`request` has been cut to the tokens whose state it hands over."""
        name = self._name_in_shared_reply(request)
        self._prefills[request.request_id] = Prefill(request, identity, name)

    def _name_in_shared_reply(self, request: "Request") -> Name | None:
        """A stream gives each sibling's ticket in that sibling's last chunk."""
        is_streamed = request.sampling_params.output_kind.name != "FINAL_ONLY"
        return None if is_streamed else name_of(request.request_id)

    def decline(self, request: "Request", identity: str) -> None:
        """`request` hands over nothing, which its reply will say."""

    def length_of(self, request_id: str) -> int | None:
        prefill = self._prefills.get(request_id)
        return prefill.request.num_prompt_tokens if prefill else None

    def publish_sums(self, sums: Mapping[str, bytes]) -> None:
        """In pull mode, vLLM itself puts its checksums beside the ticket."""

    def step(
        self,
        scheduled: Mapping[str, int],
        table_of: Callable[[str], BlockTable],
        orders: SchedulerMetadata,
    ) -> None:
        for request_id in scheduled.keys() & self._prefills.keys():
            prefill = self._prefills[request_id]
            request = prefill.request
            if not prefill.can_be_read:
                continue
            if self._absorbs_placeholders(request, scheduled[request_id]):
                self._discard(self._prefills.pop(request_id))
            elif request.num_computed_tokens + scheduled[request_id] >= request.num_prompt_tokens:
                self._draft(prefill, self._live(request, table_of(request_id)))
        orders.seals, self._seals = self._seals, []
        if not scheduled and self._leases:
            self._make_room_for_siblings()
        for request_id, cause in self.lease_server.reap():
            self._leases.pop(request_id, None)
            orders.frees.append(request_id)
            if cause is Cause.LEASE_EXPIRED:
                logger.warning("Freeing request %s: no decode engine released it", request_id)
                self._tally.count("leases_expired")
        if orders.frees:
            self._tally.leases_held(self.lease_server.held)

    def _make_room_for_siblings(self) -> None:
        """Gives up the leases of requests whose other prompts cannot be scheduled.

        Their reply waits for those prompts, so no D could release the blocks that they need.
        """
        prefills = self._prefills.values()
        # A prompt whose last step is in flight may be about to make room.
        if any(it.request.num_computed_tokens >= it.request.num_prompt_tokens for it in prefills):
            return
        stuck = {it.name.stem for it in prefills if it.name}
        self._give_up(lambda name: name.stem in stuck)

    def _give_up(self, is_unwanted: Callable[[Name], bool]) -> None:
        for request_id, (name, lease_id) in list(self._leases.items()):
            if is_unwanted(name):
                self.lease_server.give_up(lease_id)
                del self._leases[request_id]

    def _absorbs_placeholders(self, request: "Request", scheduled: int) -> bool:
        """Whether this step spoils the state, so that D must compute the prompt itself.

        Beside decoding requests, vLLM pads a one-token step with placeholder drafts. It takes them
        back out of recurrent state only if some token came before.
        """
        padded = request.num_computed_tokens == 0 and scheduled > request.num_prompt_tokens
        return padded and any(group.recurrent for group in self._groups)

    def _live(self, request: "Request", table: BlockTable) -> list[list[int]]:
        return live_table(self._groups, table, 0, request.num_prompt_tokens)

    def _draft(self, prefill: Prefill, blocks: list[list[int]]) -> SealOrder:
        # A preempted request runs its last step again, in other blocks.
        self._discard(prefill)
        request, lease_server = prefill.request, self.lease_server
        tokens = request.num_prompt_tokens
        lease_id = lease_server.draft(Lease(request.request_id, prefill.identity, tokens, blocks))
        prefill.draft = SealOrder(
            lease_server.address, lease_server.secret, lease_id, tokens, blocks
        )
        self._seals.append(prefill.draft)
        return prefill.draft

    def _discard(self, prefill: Prefill) -> None:
        if prefill.draft is not None:
            self.lease_server.discard(prefill.draft.lease)

    def finish(
        self, request: "Request", table: BlockTable, completed: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the blocks are now leased, and the parameters for D."""
        prefill = self._prefills.pop(request.request_id, None)
        if (name := prefill.name if prefill else None) and name.choice is not None:
            self._give_up(lambda other: other.parent == name.parent)
        if prefill is None or not prefill.can_be_read:
            return False, to_params(None) if completed else None
        if not completed or request.num_computed_tokens != request.num_prompt_tokens:
            self._discard(prefill)
            return False, to_params(None) if completed else None
        blocks = self._live(request, table)
        draft = prefill.draft
        if draft is None or draft.blocks != blocks:
            draft = self._draft(prefill, blocks)
        weights = self._label_of(request)
        self.lease_server.grant(draft.lease, weights)
        if name:
            self._leases[request.request_id] = name, draft.lease
        self._tally.leases_held(self.lease_server.held)
        ticket = Ticket(
            remote_engine_id=self.lease_server.engine_id,
            remote_host=self.lease_server.address[0],
            remote_port=self.lease_server.address[1],
            remote_lease=draft.lease,
            remote_identity=prefill.identity,
            remote_num_tokens=draft.num_tokens,
            remote_block_ids=blocks,
            remote_weights=weights,
            remote_sum_sizes=self.lease_server.sum_sizes,
        )
        return True, to_params(ticket)
