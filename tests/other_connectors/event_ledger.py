"""What an engine holds, according to its KV event stream alone, as a cache-aware router sees it."""

from collections import Counter

import msgspec
import zmq

DEVICE, HOST = "GPU", "CPU"


class Ledger:
    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._next = None
        # vLLM may cache one hash in several blocks, and announces each.
        self.held = Counter()
        self.groups = {}
        self._children = {}
        self.events = []

    def close(self):
        self._socket.close(linger=0)

    def read(self):
        while self._socket.poll(0):
            _, number, payload = self._socket.recv_multipart()
            number = int.from_bytes(number, "big")
            assert self._next in (None, number), "a batch of events was lost"
            self._next = number + 1
            for event in msgspec.msgpack.decode(payload)[1]:
                self._apply(event)
        return self

    def chain(self, tokens):
        """The hashes of the leading blocks of `tokens` that were ever announced."""
        hashes, size = [], self.block_size
        for start in range(0, len(tokens), size):
            key = hashes[-1] if hashes else None, tuple(tokens[start : start + size])
            if key not in self._children:
                break
            hashes.append(self._children[key])
        return hashes

    @property
    def block_size(self):
        return next((group["block_size"] for group in self.groups.values()), 1)

    def promised_hit(self, tokens, *media):
        """The longest prefix that every group is said to hold there, short of the last token."""
        hashes = self.chain(tokens[:-1])
        for count in range(len(hashes), 0, -1):
            if all(
                any(self.held[medium, number, block] > 0 for medium in media)
                for number, group in self.groups.items()
                for block in hashes[self._first_needed(group, count) : count]
            ):
                return count * self.block_size
        return 0

    def _first_needed(self, group, count):
        if group["kv_cache_spec_kind"] == "mamba":
            return count - 1
        window = group.get("kv_cache_spec_sliding_window")
        return max(count * self.block_size - window + 1, 0) // self.block_size if window else 0

    def _apply(self, event):
        self.events.append(event)
        change = {"BlockStored": 1, "BlockRemoved": -1}[event["type"]]
        for block in event["block_hashes"]:
            self.held[event["medium"], event["group_idx"], block] += change
        if change > 0 and event["medium"] == DEVICE:
            self.groups.setdefault(event["group_idx"], event)
            if event["kv_cache_spec_kind"] == "full_attention":
                self._name_blocks(event)

    def _name_blocks(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        for index, block in enumerate(event["block_hashes"]):
            self._children[parent, tuple(event["token_ids"][index * size :][:size])] = block
            parent = block
