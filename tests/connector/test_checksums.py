"""What D has vLLM compare of a load, judged by vLLM's own checksum scheduler."""

import itertools
from types import SimpleNamespace as Bag

import numpy as np
import pytest

from hybridkv.connector.checksums import VllmChecksums
from hybridkv.connector.failures import Cause
from hybridkv.connector.layout.addresses import Group
from hybridkv.errors import UsageError
from tests.host.forking import on_host

WINDOW = 64
RECURRENT = Group(16, recurrent=True)


def checksums_of(*groups, is_on=True, has_drafts=False, has_digest=True):
    windows = [group.reach and group.reach + 1 for group in groups]
    return VllmChecksums(groups, windows, is_on=is_on, has_drafts=has_drafts, has_digest=has_digest)


class Engine:
    """vLLM's checksum scheduler over one attention group, with one number for each token's K/V."""

    def __init__(self, block, window, held, end):
        from vllm.distributed.kv_transfer.kv_checksum.scheduler import KVChecksumScheduler
        from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        self.group = Group(block, reach=window and window - 1)
        self.ours, self.live = checksums_of(self.group), self.group.live_tokens(held, end)
        dead = self.group.live_tokens(0, end).start // block
        row = [Bag(block_id=it, is_null=it < dead) for it in range(-(-end // block))]
        params = window and SlidingWindowManager.Params(sliding_window=window)
        group = Bag(block_size=block, manager_config=Bag(params=params), dcp_sharded=False)
        manager = Bag(
            kv_cache_config=Bag(transfer_group_ids=[0], kv_cache_groups=[group]),
            get_blocks=lambda _: Bag(blocks=[row]),
        )
        axes = ("tensor", "pipeline", "prefill_context", "decode_context")
        parallel = Bag(**{f"{axis}_parallel_size": 1 for axis in axes})
        connector = Bag(
            get_external_cache_hit_sources=lambda *_: (
                {} if self.ours.has_nothing_to_compare("id") else {CacheHitSource.P2P: 1}
            )
        )
        config = Bag(kv_transfer_config=Bag(), parallel_config=parallel)
        self.vllms = KVChecksumScheduler(config, manager, connector)

    def step(self, request, scheduled, values, *, fitted=True):
        """Whether the request's load, if it has one, passes."""
        from vllm.distributed.kv_transfer.kv_checksum import checksum
        from vllm.v1.outputs import KVConnectorOutput

        step = Bag(num_scheduled_tokens=scheduled, kv_checksum_scheduled=None)
        self.vllms.on_scheduled(step, {"id": request})
        if fitted:
            self.ours.step(step, lambda _: request.num_prompt_tokens)
        if step.kv_checksum_scheduled is None:
            return True
        due = step.kv_checksum_scheduled
        blocks, size = (due.reqs_to_send | due.reqs_to_recv)["id"], self.group.block_size
        start, ids = blocks.groups[0]
        sums = [[values[: blocks.num_tokens][it * size : (it + 1) * size].sum()] for it in ids]
        group = checksum.KVChecksumGroup(start, [(1, 0)], np.array(sums, dtype=np.uint64))
        record = checksum.KVChecksumRecord((0, 0, 0), {"id": {0: group}}, frozenset(), {0: 1})
        output = KVConnectorOutput(finished_recving=set(due.reqs_to_recv), kv_checksums=[record])
        self.vllms.update_from_output(output)
        return not output.failed_recving


def passes(on_p, on_d, window, held, end, *, fitted=True, damaged=None, padding=0):
    from vllm.v1.engine import FinishReason

    prefill, decode = Engine(on_p, window, 0, end), Engine(on_d, window, held, end)
    values, params = np.arange(1, end + padding + 1), {"do_remote_prefill": True}
    request = Bag(request_id="id", num_computed_tokens=0, num_prompt_tokens=end)
    request.kv_transfer_params = {"do_remote_decode": True}
    request.get_finished_reason = lambda: FinishReason.LENGTH
    prefill.step(request, {"id": end + padding}, values, fitted=fitted)
    prefill.vllms.request_finished(request, params)

    request.kv_transfer_params = params
    values[held : decode.live.start] = 0
    if damaged is not None:
        values[damaged] += 1
    if fitted:
        assert decode.ours.expect("id", prefill.ours.sum_sizes, held, end) is None
    decode.vllms.add_recv(request, end, end - held)
    return decode.step(request, {}, values, fitted=fitted)


@on_host
def test_vllm_passes_every_healthy_load_and_fails_damage_in_the_blocks_that_it_compares():
    pytest.importorskip("vllm.distributed.kv_transfer.kv_checksum")
    import logging

    logging.disable(logging.ERROR)
    for on_p, on_d, window in itertools.product((16, 32, 48), (16, 32, 48), (None, WINDOW)):
        for end in (1, 15, 16, 17, 63, 64, 65, 78, 79, 80, 95, 96, 97, 127, 200):
            for held in range(0, end, on_d):
                case = on_p, on_d, window, held, end
                assert passes(*case), case
                if on_p == on_d:
                    assert not passes(*case, damaged=end - 1), case
    assert not passes(48, 16, WINDOW, 16, 200, damaged=144)
    assert passes(16, 16, None, 0, 5, padding=3)
    # Left to itself, vLLM fails a cut window, a hit within P's block, and a padded step.
    assert not passes(16, 16, WINDOW, 0, 200, fitted=False)
    assert not passes(48, 16, None, 16, 200, fitted=False)
    assert not passes(16, 16, None, 0, 5, padding=3, fitted=False)


@pytest.mark.parametrize(("p_drafts", "d_drafts"), [(False, False), (True, False), (False, True)])
def test_recurrent_state_is_compared_unless_a_side_has_drafts(p_drafts, d_drafts):
    decode = checksums_of(RECURRENT, has_drafts=d_drafts)
    decode.expect("id", checksums_of(RECURRENT, has_drafts=p_drafts).sum_sizes, 0, 40)
    assert decode.has_nothing_to_compare("id") == (p_drafts or d_drafts)
    decode.forget("id")
    assert not decode.has_nothing_to_compare("id")


def test_a_p_without_checksums_is_incompatible_with_a_d_that_has_them():
    on, off = checksums_of(Group(16)), checksums_of(Group(16), is_on=False)
    failure = on.expect("id", off.sum_sizes, 0, 40)
    assert failure.cause is Cause.INCOMPATIBLE and "off on P" in failure.message
    assert off.expect("id", on.sum_sizes, 0, 40) is None
    assert off.expect("id", off.sum_sizes, 0, 40) is None


def test_with_the_digest_off_no_loaded_byte_goes_unchecked():
    for group, has_drafts in ((Group(16, reach=WINDOW - 1), False), (RECURRENT, True)):
        with pytest.raises(UsageError, match="enable_kv_checksum with the digest off"):
            checksums_of(group, has_drafts=has_drafts, has_digest=False)
    decode = checksums_of(Group(16), RECURRENT, has_digest=False)
    assert decode.expect("id", (48, 1), 48, 100) is None
    assert decode.expect("id", (48, 1), 16, 100).cause is Cause.INCOMPATIBLE


def test_a_step_tells_a_member_of_a_multi_connector_that_checksums_are_on():
    member = checksums_of(Group(16), is_on=False)
    assert member.step(Bag(), lambda _: None) == {} and not member.refusals(["id"])
    assert member.step(Bag(kv_checksums_to_send={"id": b"sums"}), lambda _: None) == {"id": b"sums"}
    assert member.sum_sizes == (16,)
    assert member.refusals(["id"])[0].failure.cause is Cause.CHECKSUM
