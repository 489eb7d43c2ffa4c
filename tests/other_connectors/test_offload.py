"""The bundled connector beside vLLM's offloading connector, judged by D's real KV event stream."""

import json
import random
import secrets
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.handoff import hand_over
from hybridkv.faults import FaultSwitch
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv_checks import Workload, verify_transfer
from tests.connector.waiting import until
from tests.other_connectors.event_ledger import DEVICE, HOST, Ledger

pytestmark = pytest.mark.slow

CONTEXT, POOL_BLOCKS = 256, 64
# Healthy float32 toys agree within 1e-5 across chunkings.
TOLERANCE = 2e-4


class Rig:
    def __init__(self, pair, switch, ledger, prefill, decode, policy):
        self.pair, self.switch, self.ledger, self.policy = pair, switch, ledger, policy
        self.prefill, self.decode = prefill, decode
        self._random = random.Random(0)

    @property
    def whole_blocks(self):
        """A length that ends with a block, and leaves nothing out of a toy's window."""
        return max(64 // self.ledger.block_size, 1) * self.ledger.block_size

    def prompt(self, length):
        return [self._random.randrange(8, 200) for _ in range(length)]

    def transfer(self, tokens):
        fields = {"request_id": secrets.token_hex(8)}

        def decode_leg(ticket):
            return self.decode.complete(tokens, kv_transfer_params=ticket, **fields)

        hand_over(self.prefill, tokens, fields, decode_leg)
        self.settle()

    def ask(self, tokens, **fields):
        """What D took from its caches, with no transfer, and its logprobs."""
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "logprobs": 5, **fields}
        reply = json.loads(self.decode.post("/v1/completions", json.dumps(body).encode()))
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return cached, sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

    def assert_as_promised(self, tokens):
        self.settle()
        promised = self.ledger.promised_hit(tokens, DEVICE, HOST)
        cached, logprobs = self.ask(tokens)
        _, afresh = self.ask(tokens, cache_salt=secrets.token_hex(8))
        assert logprobs == pytest.approx(afresh, abs=TOLERANCE), f"after a hit of {cached}"
        assert cached == promised
        return cached

    def settle(self):
        """Events come in order, so a new prompt's offload follows all that went before it."""
        marker = self.prompt(self.ledger.block_size + 1)
        self.ask(marker)
        until(lambda: self.ledger.read().promised_hit(marker, HOST))

    def evict(self, tokens):
        """Other prompts take the pool until the stream says that the first block has left it."""
        first = self.ledger.chain(tokens)[:1]
        for _ in range(POOL_BLOCKS):
            if not any(self.ledger.held[DEVICE, g, b] for g in self.ledger.groups for b in first):
                return
            self.ask(self.prompt(CONTEXT - 1))
            self.settle()
        pytest.fail("no event told of the eviction")


def matrix(*values):
    return pytest.param(values, marks=pytest.mark.matrix, id="-".join(values))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("gemma3", "bundled", "fail"), id="gemma3-bundled-fail"),
        matrix("nemotron-h", "bundled", "recompute"),
        matrix("nemotron-h", "bundled-push", "fail"),
    ],
)
def rig(request):
    toy, connector, policy = request.param
    with tempfile.TemporaryDirectory() as folder:
        endpoint = f"ipc://{folder}/events"
        events = {"enable_kv_cache_events": True, "endpoint": endpoint}
        switch = FaultSwitch(Path(folder, "fault"))
        config = PairConfig(
            model=f"toy:{toy}",
            connector=f"{connector}+offload",
            device="cpu",
            probe=True,
            router=False,
            vllm_args=[
                *("--max-model-len", CONTEXT, "--num-gpu-blocks-override", POOL_BLOCKS),
                *("--kv-transfer-config.kv_load_failure_policy", policy),
            ],
            decode_args=[
                *("--kv-events-config", json.dumps(events), "--enable-prompt-tokens-details")
            ],
        )
        with (
            closing(Ledger(endpoint)) as ledger,
            launch_pair(plan_pair(switch.wire(config)), folder) as pair,
            closing(EngineClient(pair, "prefill", 60)) as prefill,
            closing(EngineClient(pair, "decode", 60)) as decode,
        ):
            rig = Rig(pair, switch, ledger, prefill, decode, policy)
            # A subscriber hears nothing of what was sent before it joined.
            until(lambda: rig.ask(rig.prompt(CONTEXT - 1)) and ledger.read().groups)
            yield rig


def test_a_transfer_is_announced_as_it_was_cached(rig):
    tokens = rig.prompt(rig.whole_blocks)
    rig.transfer(tokens)
    assert rig.assert_as_promised(tokens + rig.prompt(5)) == rig.whole_blocks


def test_evicted_state_comes_back_from_the_offloader(rig):
    tokens = rig.prompt(rig.whole_blocks)
    rig.transfer(tokens)
    rig.evict(tokens)
    assert rig.assert_as_promised(tokens + rig.prompt(5)) == rig.whole_blocks


@pytest.mark.parametrize("length", [129, 150, 200])
def test_a_later_hit_reads_nothing_that_a_load_left_out(rig, length):
    """D's window starts inside a block, and a hit a few tokens shorter reads all of that block."""
    tokens = rig.prompt(length)
    rig.transfer(tokens)
    rig.evict(tokens)
    rig.assert_as_promised(tokens)


def test_refused_state_is_neither_announced_nor_offloaded(rig):
    tokens = rig.prompt(rig.whole_blocks)
    rig.switch.plant("region-alias", guarded=True)
    try:
        if rig.policy == "fail":
            with pytest.raises(RequestFailed):
                rig.transfer(tokens)
        else:
            rig.transfer(tokens)
    finally:
        rig.switch.plant(None)
    rig.settle()
    if rig.policy == "fail":
        assert rig.ledger.chain(tokens) == []
        assert rig.assert_as_promised(tokens + rig.prompt(5)) == 0
    else:
        rig.evict(tokens)
        assert rig.assert_as_promised(tokens + rig.prompt(5)) == rig.whole_blocks


def test_the_probe_passes_a_nested_connector_and_catches_a_fault_in_it(rig):
    workload = Workload(lengths=(2, 65, 150))
    assert verify_transfer(rig.pair, workload).verdict == "pass"
    rig.switch.plant("success-wrong-bytes")
    try:
        report = verify_transfer(rig.pair, workload)
    finally:
        rig.switch.plant(None)
    assert (report.verdict, report.findings[0].code) == ("fail", "transfer-mismatch")
