"""The probe's gather, poison, digests and fingerprints give on a GPU what they give on the host."""

import pytest
import torch
from hypothesis import given, settings

from hybridkv.connector.layout.digest import digest, to_manifest
from hybridkv.probe.capture.copies import PendingCapture, beside_the_model, to_device
from hybridkv.state.diff import Differ
from hybridkv.state.fingerprint import fingerprints
from hybridkv.state.values import POISON_BYTE
from tests.connector.caches import Cache, Shape, allocate
from tests.connector.caches import Model as ConnectorModel
from tests.connector.plain_digest import plain_digest
from tests.probe.test_orderings import never_waiting
from tests.state.pools import Layout, Model, Rank, layouts, models, snapshot

pytestmark = pytest.mark.gpu
examples = settings(max_examples=100 if torch.cuda.is_available() else 5)
# About a second of a GPU's clock.
BUSY_CYCLES = 2_000_000_000


def captured(rank):
    capture = PendingCapture(rank.model.tokens)
    with never_waiting():
        for paged, span, blocks in rank.reads():
            table = to_device(blocks, rank.pool.device)
            capture.add(paged.part, span, paged.read(table, span), table)
    return capture.snapshot


def poison(rank):
    with beside_the_model(rank.pool.device):
        for paged, span, blocks in rank.reads():
            paged.poison(blocks, span)


@examples
@given(models, layouts)
def test_a_gather_has_the_hosts_digests_until_it_is_poisoned(gpu, model, layout):
    host, rank = (Rank(model, layout, 0, model.truth(), device) for device in ("cpu", gpu))
    expected = snapshot([host])
    assert Differ(expected, captured(rank)).identical
    poison(rank)
    assert not Differ(expected, captured(rank)).identical
    host.pool.view(torch.uint8).view(len(host.pool), -1)[list(host.live)] = POISON_BYTE
    assert torch.equal(rank.pool.cpu().view(torch.uint8), host.pool.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_fingerprints_are_the_hosts(gpu, dtype):
    values = torch.randn(5, 4, 3000, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(fingerprints(values.to(gpu)).cpu(), fingerprints(values))


def test_no_poison_waits_for_the_model_in_two_rounds_of_torchs_streams(cuda):
    rank = Rank(Model(), Layout(), 0, Model().truth(), cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        # Loading a kernel for the first time can wait for the device.
        poison(rank)
        torch.cuda._sleep(3 * BUSY_CYCLES)
        step = torch.cuda.current_stream().record_event()
        for _ in range(64):
            poison(rank)
        assert not step.query()
    step.synchronize()


def test_the_connectors_digest_waits_for_its_fence_and_for_no_later_step(cuda):
    table, num_blocks = allocate(Shape(), 100)
    cache = Cache(ConnectorModel(), Shape(), 0, num_blocks)
    extent = cache.extent(table, 0, 100)
    with torch.cuda.stream(torch.cuda.Stream()):
        memory = cache.copied_to(cuda)
        with memory.side_stream():
            stale = to_manifest(digest(memory, extent))
        torch.cuda._sleep(BUSY_CYCLES)
        memory.segments[0].fill_(7)
        fence = memory.fence()
        torch.cuda._sleep(BUSY_CYCLES)
        later_step = memory.fence()
        memory.wait(fence)
        with memory.side_stream():
            found = to_manifest(digest(memory, extent))
        assert not later_step.query()
    later_step.synchronize()
    cache.pool[:] = 7
    assert stale != found == to_manifest(plain_digest(cache.memory(), extent))
