import msgspec
import pytest

from hybridkv.errors import UsageError
from hybridkv.probe.samples import sampler
from hybridkv.state import hashing
from hybridkv_checks.live import LiveRun, Sampling
from hybridkv_checks.live.ledger import rarest_fault_ruled_out
from hybridkv_checks.live.matching import PATIENCE_SECONDS
from hybridkv_checks.report.against.records import evidence_of, where_of
from tests.live.simulated import TOKENS
from tests.state.pools import Layout, Model
from tests.transfer.support import outcome

VALUE = ("v", 1, 5, 0)


def sending(p, d, prompts=(1,), **decoding):
    return lambda: [d.decode(prompt, p.prefill(prompt), **decoding) for prompt in prompts]


def test_a_healthy_pair_passes_across_layouts_and_keeps_nothing(world):
    p = world.add("prefill", Layout(kernel_block=3), Model(window=4))
    d = world.add("decode", Layout(tp=4, head_major=False), Model(window=4))
    before = [rank.pool.clone() for rank in d.ranks]
    report = world.watch(sending(p, d, range(10)))
    assert outcome(report) == ("pass", [])
    assert (report.evidence["requests"], report.evidence["rules_out_one_in"]) == (10, 3)
    assert all(rank.pool.equal(pool) for rank, pool in zip(d.ranks, before, strict=True))
    assert (p.sampler, d.sampler) == (None, None)
    assert not any(one.by_tag for one in (*p.recorders, *d.recorders))


def test_one_bit_is_traced_to_its_route_layer_part_rank_and_head(world, p, d):
    other_p, bad = world.add("prefill-2"), world.add("decode-2", Layout(tp=2))
    report = world.watch(
        sending(p, d),
        sending(other_p, bad, (2, 3)),
        lambda: bad.flip(*VALUE),
        sending(other_p, bad, (4,)),
    )
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    where = report.findings[0].where
    assert (where["route"], where["count"], where["heads"]) == (
        ["prefill-2", "decode-2"],
        1,
        [1, 2],
    )
    assert where["affected"] == [{"rank": 1, "part": "v", "layers": ["attention"]}]
    assert report.evidence["rules_out_one_in"] is None
    assert where_of(report.findings[0])["rank"] == 1 and evidence_of(report)["requests"] == 4


@pytest.mark.parametrize(("hit", "verdict"), [(4, "fail"), (8, "pass")])
def test_what_d_had_cached_is_left_out(world, p, d, hit, verdict):
    d.flip(*VALUE)
    assert world.watch(sending(p, d, hit=hit)).verdict == verdict


def test_two_runs_of_one_prompt_are_not_mixed_up_and_count_as_one_prompt(world, p, d):
    def crossing():
        first = p.prefill(1)
        p.flip(*VALUE)
        second = p.prefill(1)
        d.flip(*VALUE)
        d.decode(1, second)
        d.flip(*VALUE)
        d.decode(1, first)

    report = world.watch(crossing)
    assert outcome(report) == ("pass", [])
    assert (report.evidence["requests"], report.evidence["distinct_prompts"]) == (2, 1)


def test_legs_that_name_no_transfer_match_by_id_or_prompt_but_never_by_a_guess(world, p, d):
    def traffic(prompt, names):
        return lambda: [
            d.decode(prompt, p.prefill(prompt, reply=False, name=n), name=n) for n in names
        ]

    report = world.watch(traffic(1, "ab"), traffic(2, [None]), traffic(3, [None, None]))
    assert outcome(report) == ("pass", ["samples-not-compared"])
    assert (report.evidence["requests"], report.evidence["not_compared"]) == (3, {"ambiguous": 2})
    d.flip(*VALUE)
    assert "prompt alone" in world.watch(traffic(4, [None])).findings[0].text()


@pytest.mark.parametrize("keeps_ticket", [True, False])
def test_a_prompt_that_d_computed_again_is_a_finding(world, p, d, keeps_ticket):
    def bypass():
        ticket = p.prefill(2, name="a")
        d.decode(2, ticket if keeps_ticket else None, stop=0, name="a")

    assert outcome(world.watch(sending(p, d), bypass)) == ("fail", ["transfer-bypassed"])


def test_requests_that_need_no_transfer_are_no_finding(world, p, d):
    def two_answers():
        _, ticket = (p.prefill(4, name=f"{index}_cmpl-0123abcd") for index in range(2))
        d.decode(4, ticket)
        d.decode(4, ticket, stop=0)

    report = world.watch(
        sending(p, d),
        lambda: d.decode(1, None, stop=0),
        sending(p, d, (2,), hit=TOKENS),
        sending(p, d, (3,), stop=0, skip_reading_external_kv=True),
        two_answers,
        lambda: d.decode(4, None, stop=0),
    )
    assert outcome(report) == ("pass", [])
    assert sorted(report.evidence["not_applicable"].values()) == [1, 1, 1, 2]


def test_a_failed_load_a_null_block_and_nan_are_findings(world, p, d):
    assert outcome(world.watch(sending(p, d, failed=True))) == ("fail", ["load-failed"])
    for rank in (*p.ranks, *d.ranks):
        rank.pool.fill_(float("nan"))
    assert outcome(world.watch(sending(p, d))) == ("fail", ["state-not-finite"])
    d.ranks[0].tables[0][1] = 0
    assert outcome(world.watch(sending(p, d))) == ("fail", ["live-entry-null"])


def test_recurrent_state_of_another_token_never_passes(world, p, d):
    assert outcome(world.watch(sending(p, d, stop=TOKENS - 1))) == ("fail", ["state-step-count"])
    d.flip("ssm", 0, 0, 0)
    report = world.watch(sending(p, d, stop=TOKENS - 1))
    assert outcome(report) == ("inconclusive", ["state-not-checked"])


def test_state_of_another_prompt_never_passes(world, p, d):
    report = world.watch(sending(p, d), lambda: d.decode(2, p.prefill(3)))
    assert (report.verdict, "other tokens" in report.summary) == ("inconclusive", True)


def test_nothing_compared_is_never_a_pass(world, p, d, monkeypatch):
    assert outcome(world.watch(lambda: None)) == ("inconclusive", ["nothing-compared"])
    unseen = ("inconclusive", ["samples-not-compared"])
    assert outcome(world.watch(lambda: d.decode(1, {"remote_request_id": "elsewhere"}))) == unseen
    assert outcome(world.watch(lambda: p.prefill(1), duration=2 * PATIENCE_SECONDS)) == unseen
    report = world.watch(sending(p, d), memory_budget=100)
    assert (outcome(report), report.evidence["not_compared"]) == (unseen, {"over-budget": 1})
    monkeypatch.setattr(sampler, "MAX_HELD", 2)
    report = world.watch(sending(p, d, range(5)))
    assert (report.evidence["requests"], report.evidence["passed_over"]) == (2, 6)
    assert outcome(report) == unseen
    # Both engines pass the third over, and it counts once.
    report = world.watch(sending(p, d, range(3)))
    assert (report.verdict, "nothing of 1 more" in report.summary) == ("pass", True)
    world.add("decode-2")
    assert "replica-not-tried" in outcome(world.watch(sending(p, d)))[1]


def test_digests_of_two_algorithms_are_no_mismatch(world, p, d, monkeypatch):
    ask = d.collective_rpc

    def ask_without_xxhash(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(hashing, "ALGORITHM", "blake3")
            return ask(*args, **kwargs)

    monkeypatch.setattr("hybridkv_checks.live.run._AT_ONCE", 1)
    d.collective_rpc = ask_without_xxhash
    assert outcome(world.watch(sending(p, d))) == ("inconclusive", ["state-not-checked"])


def test_both_sides_choose_the_same_share(world, p, d, monkeypatch):
    seeded = iter(range(999))
    monkeypatch.setattr("secrets.token_hex", lambda _: f"{next(seeded):x}")
    report = world.watch(sending(p, d, range(200)), share=0.1)
    assert outcome(report) == ("pass", [])
    assert 10 <= report.evidence["requests"] <= 30
    assert report.evidence["requests_seen"] == {"prefill": 200, "decode": 200}


def test_no_id_or_value_leaves_the_engine(world, p, d):
    def traffic():
        d.decode(1, p.prefill(1, name="canary"), name="canary")

    assert world.watch(traffic).verdict == "pass"
    sent = b"".join(p.sent + d.sent)
    assert b"canary" not in sent and msgspec.msgpack.encode([1] * (TOKENS + 1)) not in sent
    for values in Model().truth().values():
        assert values[0, 0, :2].numpy().tobytes() not in sent


def test_the_limits_end_the_run(world, p, d):
    endless = [sending(p, d, (prompt,)) for prompt in range(50)]
    assert 3 <= world.watch(*endless, requests=3, duration=None).evidence["requests"] < 10
    assert world.watch(lambda: p.prefill(1), requests=1, duration=None).verdict == "inconclusive"
    d.flip(*VALUE)
    assert world.watch(*endless, until_fail=True, duration=None).evidence["requests"] == 1


def test_ctrl_c_keeps_what_was_found_and_stops_the_sampling(world, p, d):
    def interrupt():
        raise KeyboardInterrupt

    d.flip(*VALUE)
    run = LiveRun(world.deployment(sending(p, d), *[int] * 3, interrupt), Sampling(share=1))
    with pytest.raises(KeyboardInterrupt) as interrupted:
        run.watch()
    run.cut_short(interrupted.value)
    assert outcome(run.report()) == ("fail", ["transfer-mismatch", "interrupted"])
    assert (p.sampler, d.sampler) == (None, None)


@pytest.mark.parametrize(
    "bad", [{"share": 0}, {"share": float("nan")}, {"requests": 0}, {"duration": -1}, {}]
)
def test_bad_options_and_a_missing_side_are_refused(world, d, bad):
    with pytest.raises(UsageError, match="must be" if bad else "both sides"):
        world.watch(int, **bad)


def test_600_clean_requests_rule_out_one_in_200():
    assert rarest_fault_ruled_out(600) == 200
    assert rarest_fault_ruled_out(590) < 200
