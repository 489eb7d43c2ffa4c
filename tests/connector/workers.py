"""The workers' halves of P and D, over real NIXL agents and a real side channel."""

import numpy as np

from hybridkv.connector.control import wire
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.control.leases import Lease
from hybridkv.connector.control.metadata import LoadOrder, SealOrder
from hybridkv.connector.control.ticket import Ticket
from hybridkv.connector.layout.addresses import live_table
from hybridkv.connector.pull.loader import Loader
from hybridkv.connector.pull.peers import Local
from hybridkv.connector.pull.publisher import StatePublisher
from hybridkv.connector.settings import Settings
from hybridkv.connector.transport import Transport
from tests.connector.caches import Cache, Model, allocate, prefilled
from tests.connector.waiting import until

MODEL = Model(kv_heads=2, kv_cell=512)
END = 100
FACTS = {"model": "m"}


def connected(cache, stack, device):
    memory = cache.memory() if device == "cpu" else cache.copied_to(device)
    transport = Transport(memory.device)
    transport.register(memory.segments[0])
    stack.callback(transport.close)
    return memory, transport


class Prefill:
    def __init__(self, stack, shape, model=MODEL, facts=FACTS, seed=0, device="cpu", **options):
        settings = Settings(**options)
        self.state = model.state(END, seed)
        self.caches, table = prefilled(model, shape, self.state, END, seed=1)
        ranks = [connected(cache, stack, device) for cache in self.caches]
        self.memories = [memory for memory, _ in ranks]
        workers = [
            wire.Worker(nixl.metadata(), nixl.memory_type, nixl.device, memory.map)
            for memory, nixl in ranks
        ]
        self.lease_server = lease_server = LeaseServer(
            settings, wire.Engine(facts, settings.digest, workers)
        )
        stack.callback(lease_server.close)
        blocks = live_table(self.caches[0].groups, table, 0, END)
        lease = lease_server.draft(Lease("request", "identity", END, blocks))
        lease_server.grant(lease)
        self.ticket = Ticket(
            lease_server.engine_id, *lease_server.address, lease, "identity", END, blocks
        )
        for rank, (memory, _) in enumerate(ranks):
            publisher = StatePublisher(settings, memory, rank)
            publisher.start(
                SealOrder(lease_server.address, lease_server.secret, lease, END, blocks)
            )
            stack.callback(publisher.close)
        if settings.digest:
            sealed = lease_server._table.find(lease)
            until(lambda: len(sealed.manifests) + len(sealed.digest_errors) == shape.tp)


class Decode:
    def __init__(self, stack, shape, rank=0, device="cpu", **options):
        settings = Settings(**options)
        self.table, num_blocks = allocate(shape, END, seed=2)
        self.cache, self.expected = (Cache(MODEL, shape, rank, num_blocks) for _ in range(2))
        memory, transport = connected(self.cache, stack, device)
        self.memory = memory
        local = Local(memory.map, rank, shape.tp, FACTS, settings.digest)
        self.loader = Loader(settings, local, memory, transport)
        stack.callback(self.loader.close)

    def load(self, ticket, held=0):
        self.memory.segments[0].fill_(255)
        self.loader.start(LoadOrder("request", ticket, held, self.table), self.memory.fence())
        return until(lambda: self.loader.reports).popleft()

    def loads_exactly(self, prefill, held=0):
        report = self.load(prefill.ticket, held)
        assert report.failure is None
        return self.holds_exactly(prefill, held)

    def holds_exactly(self, prefill, held=0):
        self.expected.pool[:] = 255
        self.expected.put(prefill.state, self.table, held, END)
        self.expected.zero_around(self.table, held, END)
        return np.array_equal(self.memory.segments[0].cpu().numpy(), self.expected.pool.ravel())
