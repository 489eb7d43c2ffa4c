"""A P or a D of `pushers` as a process, to put on a host of its own. It takes one call per line."""

import contextlib
import json
import sys

from hybridkv.connector.control.ticket import Invitation
from tests.connector import pushers
from tests.connector.caches import Model, Shape
from tests.connector.waiting import until

# Two megabytes of state, so that a slow link leaves much of it in P's socket.
MODEL = Model(kv_cell=4096)
SENTINEL = 0


class Prefill:
    def __init__(self, stack, host, machine):
        if machine == "other":
            pushers.this_process = lambda: "another-boot pid:[1] 1"
        self.pusher = pushers.Pusher(stack, Shape(), MODEL, side_channel_host=host)

    def prefill(self, seed):
        self.pusher.arrive(seed).complete()
        return self.pusher.push_server.address

    def is_free(self):
        return self.pusher.frees_its_blocks() and self.pusher.holds_nothing()


class Decode:
    def __init__(self, stack, guard):
        self.receiver = pushers.Receiver(stack, Shape(), MODEL, peer_timeout_seconds=1.5)
        self.loader, self.pool = self.receiver.loaders[0], self.receiver.caches[0].pool
        if guard == "none":
            self.loader._withdraw = lambda *_: True

    def start(self, address):
        """Returns once the first bytes are here."""
        self.receiver.join(Invitation(*address, pushers.KEY))
        self.receiver.offer()
        until(lambda: self.receiver.live_bytes or self.loader.reports, pause=0.02)

    def outcome(self):
        (report,) = self.receiver.reports()
        self.unsettled = report.unsettled
        return report.failure and report.failure.cause

    def has_settled(self):
        return not self.unsettled or bool(self.loader.settled)

    def holds(self, seed):
        return self.receiver.holds_exactly(MODEL.state(self.receiver.end, seed))

    def reuse_the_blocks(self):
        self.pool[:] = SENTINEL

    def bytes_overwritten(self):
        return int((self.pool != SENTINEL).sum())


if __name__ == "__main__":
    # NIXL and UCX log to the standard output.
    with contextlib.ExitStack() as stack, open(int(sys.argv[1]), "w") as answers:
        side = {"prefill": Prefill, "decode": Decode}[sys.argv[2]](stack, *sys.argv[3:])
        for line in sys.stdin:
            name, *args = json.loads(line)
            print(json.dumps(getattr(side, name)(*args)), file=answers, flush=True)
