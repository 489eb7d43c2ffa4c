"""The hits that are due, and the findings where they do not come."""

import random

import pytest

from hybridkv.probe.caches.calls import Admission, CacheRules
from hybridkv_checks.compare.cache_settings import CacheGroup, CacheSettings, Offloader
from hybridkv_checks.compare.due_hits import Served, due_from_offloader, due_from_prefix_cache
from hybridkv_checks.compare.hits import HitLedger, due_hits
from hybridkv_checks.scenario.caches import CacheWriter
from hybridkv_checks.scenario.records import Edges

FULL, WINDOW = CacheGroup("full-attention", 8, "attn"), CacheGroup("sliding-window", 8, "swa")
STATE = CacheGroup("recurrent", 8, "mixer")
CHUNKS = CacheGroup("chunked-attention", 8, "local", window=16)
EAGER = Offloader(name="offload", is_eager=True)
TEXT = list(range(600))


def caches(*groups, offloader=None, on=True, **rules):
    usual = {"block": 8, "match_unit": 8, "lookahead": 0, "retention_interval": 0}
    rules = CacheRules(**usual | {"free_blocks": 1000} | rules)
    return CacheSettings(
        rules=rules, groups=groups, prefix_caching=on, offloader=offloader, block_bytes=10
    )


def served(place, prompt, began_at=0, **fields):
    usual = {"label": f"request {place}", "namespace": "", "answer": [-1], "turn": (0, 0, place)}
    return Served(number=place, prompt=prompt, began_at=began_at, **usual | fields)


def codes(requests, settings, *, floods=False, tiers=("prefix cache",)):
    ledger = HitLedger(settings)
    ledger.add(requests, list(due_hits(requests, settings, floods=floods)))
    return [(finding.code, finding.where.get("group")) for finding in ledger.check(tiers).findings]


@pytest.mark.parametrize(
    ("settings", "first", "second", "due"),
    [
        (caches(FULL), 30, [*TEXT[:20], -5], 16),
        (caches(FULL), 16, TEXT[:16], 8),
        (caches(FULL, STATE), 30, [*TEXT[:20], -5], 0),
        (caches(FULL, STATE), 30, TEXT[:40], 24),
        (caches(FULL, STATE), 24, TEXT[:40], 16),
        (caches(FULL, STATE, match_unit=2), 30, TEXT[:40], 28),
        (caches(FULL, STATE, lookahead=1), 25, [*TEXT[:24], -5, -5], 0),
        (caches(FULL, WINDOW, retention_interval=16), 40, [*TEXT[:27], -5], 16),
        (caches(FULL, WINDOW, retention_interval=None), 40, [*TEXT[:27], -5], 24),
        (caches(FULL, CHUNKS), 40, [*TEXT[:27], -5], 24),
        (caches(FULL, on=False), 30, TEXT[:30], 0),
    ],
)
def test_the_due_hit_follows_the_groups_and_the_settings(settings, first, second, due):
    requests = [served(0, TEXT[:first]), served(1, second)]
    assert due_from_prefix_cache(requests[1], requests, settings) == due


@pytest.mark.parametrize(("shared", "due"), [(27, 0), (43, 40)])
def test_a_request_leaves_nothing_of_the_chunks_before_its_load(shared, due):
    requests = [served(0, TEXT[:50], began_at=40), served(1, [*TEXT[:shared], -5])]
    assert due_from_prefix_cache(requests[1], requests, caches(FULL, CHUNKS)) == due


@pytest.mark.parametrize(("starts", "hit", "due"), [(True, 8, 48), (False, 8, 0), (False, 16, 48)])
def test_an_offloader_may_decline_to_add_to_a_hit_inside_a_chunk(starts, hit, due):
    offloader = Offloader(name="simple-offload", is_eager=True, starts_inside_chunks=starts)
    settings = caches(FULL, CHUNKS, offloader=offloader)
    requests = [served(0, TEXT[:50]), served(1, TEXT[:50], began_at=hit)]
    assert due_from_offloader(requests[1], requests, settings) == due


def test_a_third_branch_is_due_what_the_second_had_to_compute():
    requests = [served(n, [*TEXT[:20], *[-n] * 20]) for n in range(3)]
    dues = [due_from_prefix_cache(one, requests, caches(FULL, STATE)) for one in requests]
    assert dues == [0, 0, 16]


@pytest.mark.parametrize("other", [{"namespace": "salt"}, {"turn": (0, 1, 0)}, {"answer": []}])
def test_nothing_is_due_from_another_salt_a_neighbour_in_flight_or_an_abort(other):
    requests = [served(0, TEXT[:30], **other), served(1, TEXT[:30])]
    assert due_from_prefix_cache(requests[1], requests, caches(FULL)) == 0


def test_a_prefix_cache_that_never_hits_names_the_group_that_lacks_its_block():
    held = Admission(in_prefix_cache=[[8, 16, 24], []])
    requests = [served(0, TEXT[:30]), served(1, TEXT[:30], admission=held)]
    assert codes(requests, caches(FULL, STATE)) == [("never-hits", 1)]


@pytest.mark.parametrize(("began_at", "found"), [(16, [("hit-missed", None)]), (24, [])])
def test_a_hit_that_stops_short_fails(began_at, found):
    assert codes([served(0, TEXT[:30]), served(1, TEXT[:30], began_at)], caches(FULL)) == found


STORED = list(range(8, 513, 8))
MINE, TINY = Offloader(name="mine"), Offloader(name="offload", is_eager=True, capacity=10)


@pytest.mark.parametrize(
    ("offloader", "floods", "length", "held", "found"),
    [
        (EAGER, False, 513, [STORED, [512]], ("stored-never-served", None)),
        (EAGER, False, 513, [STORED, []], ("never-hits", 1)),
        (MINE, True, 513, None, ("stored-never-served", None)),
        (MINE, True, 241, None, ("hits-not-checked", None)),
        (MINE, False, 513, None, ("hits-not-checked", None)),
    ],
)
def test_an_offloader_that_serves_nothing_is_no_pass(offloader, floods, length, held, found):
    back = served(1, TEXT[:length], was_evicted=True, admission=Admission(in_offloader=held))
    settings = caches(FULL, STATE, offloader=offloader)
    requests = [served(0, TEXT[:length]), back]
    assert codes(requests, settings, floods=floods, tiers=["offloader"]) == [found]


def test_an_offloader_too_small_to_owe_anything_is_no_pass_though_it_served_something():
    back = served(1, TEXT[:30], 8, was_evicted=True, admission=Admission(offloaded=8))
    found = codes([served(0, TEXT[:30]), back], caches(FULL, offloader=TINY), tiers=["offloader"])
    assert found == [("hits-not-checked", None)]


@pytest.mark.parametrize(("began_at", "found"), [(0, [("hits-not-checked", None)]), (8, [])])
def test_a_group_with_unknown_rules_must_hit_something(began_at, found):
    requests = [served(0, TEXT[:30]), served(1, TEXT[:30], began_at)]
    assert codes(requests, caches(FULL, CacheGroup("other", 8))) == found


@pytest.mark.parametrize(
    ("context", "block", "longest", "is_cut_short"),
    [(2048, 1088, 0, True), (8192, 1088, 2177, False), (1 << 18, 1 << 18, 33, False)],
)
def test_a_scenario_follows_real_sizes(context, block, longest, is_cut_short):
    sizes = frozenset({block if block < context else 16})
    edges = Edges(
        block_sizes=sizes, windows=frozenset(), chunk=512, max_model_len=context, vocab_size=99
    )
    scenario = CacheWriter(edges, random.Random(0), caches(FULL, block=block)).write("salts")
    lengths = [len(request.prompt) for one in scenario.rounds for request in one.requests]
    assert (max(lengths, default=0), scenario.is_cut_short) == (longest, is_cut_short)


@pytest.mark.parametrize(
    "extra", [{"store_threshold": 2}, {"access_mode": "write_only"}, {"store_trigger": "on_x"}]
)
def test_a_setting_that_switches_a_cache_off_is_named(extra):
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    offloader = Offloader.of(config, 8, plan=None)
    ledger = HitLedger(caches(FULL, offloader=offloader, on=False))
    check = ledger.check(["prefix cache", "offloader"])
    ((key, value),) = extra.items()
    flags = [finding.where["flag"] for finding in check.findings]
    assert flags == ["--no-enable-prefix-caching", f"{key}={value}"]
    assert check.check().status == "not-checked"
