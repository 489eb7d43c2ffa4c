"""Both halves of a P and a D that push, over real NIXL agents and a real side channel."""

from types import SimpleNamespace

import numpy as np

from hybridkv.connector.control import wire
from hybridkv.connector.control.metadata import LoadOrder, SchedulerMetadata
from hybridkv.connector.control.ticket import Invitation
from hybridkv.connector.layout.addresses import live_table
from hybridkv.connector.pull.peers import Local
from hybridkv.connector.pull.publisher import StatePublisher
from hybridkv.connector.push.decode import Joins
from hybridkv.connector.push.loader import PushLoader
from hybridkv.connector.push.prefill import PushPrefillSide
from hybridkv.connector.push.receive_agent import this_process
from hybridkv.connector.push.server import PushServer
from hybridkv.connector.push.writer import Writer
from hybridkv.connector.settings import Settings
from hybridkv.connector.tally import Tally
from tests.connector.caches import MAMBA, Cache, allocate
from tests.connector.waiting import until
from tests.connector.workers import END, FACTS, MODEL, connected

KEY = "the-routers-request-id"


class Pusher:
    """P with one request. Its cache holds only what the steps so far have computed."""

    def __init__(self, stack, shape, model=MODEL, end=END, **options):
        settings = Settings(**options)
        self.model, self.end, self.shape = model, end, shape
        self.weights = "first"
        self.table, num_blocks = allocate(shape, end, seed=1)
        self.caches = [Cache(model, shape, rank, num_blocks) for rank in range(shape.tp)]
        ranks = [connected(cache, stack, "cpu") for cache in self.caches]
        workers = [nixl.describe(memory.map, this_process()) for memory, nixl in ranks]
        self.push_server = PushServer(settings, wire.Engine(FACTS, settings.digest, workers))
        self.side = PushPrefillSide(
            self.push_server, self.caches[0].groups, Tally(), lambda _: self.weights, lag=0
        )
        self.writers = [Writer(settings, *it, rank) for rank, it in enumerate(ranks)]
        self.publishers = [
            StatePublisher(settings, memory, rank) for rank, (memory, _) in enumerate(ranks)
        ]
        for part in (self.push_server, *self.writers, *self.publishers):
            stack.callback(part.close)
        self.invitation = Invitation(*self.push_server.address, KEY)
        self.freed = []

    def arrive(self, seed=0):
        self.state = self.model.state(self.end, seed)
        self.request = SimpleNamespace(
            request_id=f"cmpl-{KEY}-0-{seed:08x}",
            num_prompt_tokens=self.end,
            num_computed_tokens=0,
            num_preemptions=0,
        )
        self.side.add(self.request, "identity")
        return self

    def step(self, stop=None, after_layer=None):
        """Computes up to token `stop`. With `after_layer`, attention layers call their hooks."""
        request, orders = self.request, SchedulerMetadata()
        scheduled = {request.request_id: stop - request.num_computed_tokens} if stop else {}
        self.side.step(scheduled, lambda _: self.table, orders)
        for layer, kind in enumerate(self.model.layers if stop else ()):
            if kind != MAMBA:
                for cache, writer in zip(self.caches, self.writers, strict=True):
                    own = self.state[layer]["kv"][:, cache.heads]
                    for token in range(request.num_computed_tokens, stop):
                        cache.token(layer, self.table, token)[:] = own[token]
                    if after_layer:
                        writer.advance(orders.pushes, None, layer)
                if after_layer:
                    after_layer(layer)
        for cache, writer, publisher in zip(
            self.caches, self.writers, self.publishers, strict=True
        ):
            if stop == self.end:
                cache.put(self.state, self.table, self.end, self.end)
            writer.advance(orders.pushes, None)
            writer.forget(orders.ended_streams)
            for seal in orders.seals:
                publisher.start(seal)
        request.num_computed_tokens = stop or request.num_computed_tokens
        self.freed += orders.frees

    def preempt(self, seed):
        """The request comes back in other blocks, and with other values."""
        self.request.num_computed_tokens = 0
        self.request.num_preemptions += 1
        self.table, _ = allocate(self.shape, self.end, seed)
        self.state = self.model.state(self.end, seed)

    def finish(self, completed=True):
        return self.side.finish(self.request, self.table, completed)

    def complete(self):
        self.step(self.end)
        return self.finish()[1]

    def frees_its_blocks(self):
        return until(lambda: self.step() or self.request.request_id in self.freed)

    def holds_nothing(self):
        self.step()
        streams = self.push_server._streams
        return until(
            lambda: (
                not (
                    streams.open
                    or self.push_server._leased
                    or self.side._pushes
                    or self.push_server.held
                )
                and not any(stream.writers for stream in streams.by_id.values())
                and not any(writer._jobs or writer._flows for writer in self.writers)
            )
        )


class Receiver:
    """D with one request, and all of its ranks."""

    def __init__(self, stack, shape, model=MODEL, end=END, **options):
        settings = Settings(**options)
        self.end = end
        self.table, num_blocks = allocate(shape, end, seed=2)
        self.caches = [Cache(model, shape, rank, num_blocks) for rank in range(shape.tp)]
        self.loaders = []
        for cache in self.caches:
            memory, transport = connected(cache, stack, "cpu")
            local = Local(memory.map, cache.rank, shape.tp, FACTS, settings.digest)
            self.loaders.append(PushLoader(settings, local, memory, transport))
            stack.callback(self.loaders[-1].close)
        self.joins = Joins(settings)
        stack.callback(self.joins.close)

    def join(self, invitation, identity="identity"):
        self.hold = self.joins.join(invitation, identity)
        return self.hold

    def offer(self, held=0):
        until(lambda: self.hold.granted)
        self.held = held
        blocks = live_table(self.caches[0].groups, self.table, held, self.end)
        for cache, loader in zip(self.caches, self.loaders, strict=True):
            cache.pool[:] = 255
            loader.start(LoadOrder("request", self.hold.ticket, held, blocks))

    def reports(self, seconds=20):
        """Releases P afterwards, as the scheduler does."""
        reports = [until(lambda it=it: it.reports, seconds).popleft() for it in self.loaders]
        self.joins.release(self.hold)
        return reports

    def has(self, pusher, layer, token):
        values = pusher.state[layer]["kv"][token]
        return all(
            np.array_equal(cache.token(layer, self.table, token), values[cache.heads])
            for cache in self.caches
        )

    def holds_exactly(self, state):
        """The live bytes and the zeros around them, and no other byte touched."""
        for cache in self.caches:
            expected = Cache(cache.model, cache.shape, cache.rank, cache.map.num_blocks)
            expected.put(state, self.table, self.held, self.end)
            expected.zero_around(self.table, self.held, self.end)
            if not np.array_equal(cache.pool, expected.pool):
                return False
        return True

    @property
    def live_bytes(self):
        return sum(int(np.count_nonzero(cache.pool % 255)) for cache in self.caches)
