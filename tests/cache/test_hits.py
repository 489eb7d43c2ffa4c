"""The hits that are due, and the findings where they do not come."""

import pytest

from hybridkv.probe.caches.calls import Admission, CacheRules
from hybridkv_checks.compare.cache_settings import CacheGroup, CacheSettings, Offloader
from hybridkv_checks.compare.due_hits import Served, due_from_prefix_cache
from hybridkv_checks.compare.hits import HitLedger, due_hits

FULL, WINDOW = CacheGroup("full-attention", 8, "attn"), CacheGroup("sliding-window", 8, "swa")
STATE = CacheGroup("recurrent", 8, "mixer")
EAGER = Offloader(name="offload", is_eager=True)
TEXT = list(range(100))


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
        (caches(FULL, on=False), 30, TEXT[:30], 0),
    ],
)
def test_the_due_hit_follows_the_groups_and_the_settings(settings, first, second, due):
    requests = [served(0, TEXT[:first]), served(1, second)]
    assert due_from_prefix_cache(requests[1], requests, settings) == due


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


@pytest.mark.parametrize(
    ("offloader", "floods", "held", "found"),
    [
        (EAGER, False, [[8, 16, 24], [24]], ("stored-never-served", None)),
        (EAGER, False, [[8, 16, 24], []], ("never-hits", 1)),
        (Offloader(name="mine"), True, None, ("stored-never-served", None)),
        (Offloader(name="mine"), False, None, ("hits-not-checked", None)),
        (
            Offloader(name="offload", is_eager=True, capacity=10),
            True,
            None,
            ("hits-not-checked", None),
        ),
    ],
)
def test_an_offloader_that_serves_nothing_is_no_pass(offloader, floods, held, found):
    back = served(1, TEXT[:30], was_evicted=True, admission=Admission(in_offloader=held))
    settings = caches(FULL, STATE, offloader=offloader)
    requests = [served(0, TEXT[:30]), back]
    assert codes(requests, settings, floods=floods, tiers=["offloader"]) == [found]


@pytest.mark.parametrize(
    "extra", [{"store_threshold": 2}, {"access_mode": "write_only"}, {"store_trigger": "on_x"}]
)
def test_a_setting_that_switches_a_cache_off_is_named(extra):
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    offloader = Offloader.of(config, 8, prefix_caching=False)
    ledger = HitLedger(caches(FULL, offloader=offloader, on=False))
    check = ledger.check(["prefix cache", "offloader"])
    ((key, value),) = extra.items()
    flags = [finding.where["flag"] for finding in check.findings]
    assert flags == ["--no-enable-prefix-caching", f"{key}={value}"]
    assert check.check().status == "not-checked"
