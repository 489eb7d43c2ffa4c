"""The rules `restored` and `kept`, from the recorder to the judge, with no engine."""

import msgspec
import pytest
import torch

from hybridkv.probe.history import fingerprinter
from hybridkv.state.fingerprint import FINGERPRINT_BYTES, fingerprints
from hybridkv_checks.compare.history import ComputedState, judge_kept
from tests.compare.paper_rank import WATCH, PaperRank, leg
from tests.probe.test_orderings import never_synchronizing, never_waiting
from tests.report.samples import request, transfer
from tests.state.pools import Layout

PROMPT = [11, 12, 13, 14, 15, 16]
DRAFTING = Layout(draft_taps=1)


def flip(values):
    values.view(torch.int32)[(0,) * values.dim()] ^= 1


def breach_of(check):
    (breach,) = check.breaches
    return breach.step, [(place.part.name, place.heads) for place in breach.places]


def restored(*legs):
    computed = ComputedState()
    for one in legs:
        computed.add(one)
    return computed.judge_restored(legs[-1:])


def prefill(tokens=PROMPT[:-1], tp=1, **options):
    ranks = [PaperRank(layout=Layout(tp=tp), rank=rank, **options) for rank in range(tp)]
    return leg("prefill", *(rank.begin(tokens).step(2).step(len(tokens) - 2) for rank in ranks))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_fingerprint_changes_with_any_bit_and_any_swap(dtype):
    values = torch.arange(1, 9).to(dtype)
    variants = [values, values[[1, 0, 2, 3, 4, 5, 6, 7]]]
    for bit in range(8 * values.nbytes):
        variants.append(values.clone())
        variants[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    hashes = [fingerprints(one[None, None]).item() for one in variants]
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (1, 4), (4, 2)])
@pytest.mark.parametrize("window", [None, 3])
def test_state_computed_for_the_same_tokens_is_restored_at_any_tp(prefill_tp, decode_tp, window):
    layout = Layout(tp=decode_tp, kernel_block=3, head_major=False, taps_last=False)
    ranks = [PaperRank(window=window, layout=layout, rank=rank) for rank in range(decode_tp)]
    decode = leg("decode", *(rank.begin(PROMPT, PROMPT[:-1]).step().step() for rank in ranks))
    for check in (restored(prefill(tp=prefill_tp, window=window), decode), judge_kept([decode])):
        assert check.bytes_compared
        assert check.breaches == check.blind == []


def test_the_state_of_other_tokens_is_not_restored_though_an_engine_computed_it():
    edited = [11, 12, 13, 99, 15, 16]
    decode = leg("decode", PaperRank().begin(edited, PROMPT[:-1]).step())
    (breach,) = restored(prefill(), decode).breaches
    assert (breach.step, breach.position, breach.source) == (1, 5, "hit")
    assert [place.tokens for place in breach.places if place.part.name == "k"] == [(3, 5)]


def test_a_recurrent_state_of_another_position_is_not_restored():
    rank = PaperRank().begin(PROMPT, PROMPT[:4])
    rank._write_state(PROMPT[:5])
    _, places = breach_of(restored(prefill(), leg("decode", rank.step(2))))
    assert [name for name, _ in places] == ["conv.x", "conv.B", "conv.C", "ssm"]


def test_a_resumed_request_is_held_to_what_it_computed_before_its_preemption():
    def resumed(damage):
        rank = PaperRank().begin(PROMPT, new_tokens=4).step(6).step()
        damage(rank.begin([*PROMPT, 7, 7], [*PROMPT, 7]))
        return restored(leg("decode", rank.step()))

    assert resumed(lambda rank: None).breaches == []
    check = resumed(lambda rank: flip(rank.slot("v", 6)))
    assert (breach_of(check), check.breaches[0].source) == ((3, [("v", [0])]), "resumption")


def test_a_request_that_went_unseen_turns_a_mismatch_into_a_blind_spot():
    computed, decode = ComputedState(), leg("decode", PaperRank().begin(PROMPT, PROMPT[:2]).step(4))
    computed.add(decode)
    computed.is_whole = False
    report = transfer(request(restored=computed.judge_restored([decode])))
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "state-not-checked")


@pytest.mark.parametrize("name", ["k", "v", "conv.B", "ssm"])
def test_one_bit_changed_between_two_steps_names_the_step(name):
    rank = PaperRank().begin(PROMPT, new_tokens=5).step(6).step()
    flip(rank.slot(name, 2))
    check = judge_kept([leg("decode", rank.step().step())])
    assert (breach_of(check), check.breaches[0].right_at) == ((3, [(name, [0])]), 2)
    report = transfer(request(kept=check))
    assert (report.findings[0].code, report.findings[0].where["step"]) == ("state-changed", 3)
    assert "D's step 3" in report.summary


def test_a_neighbours_write_during_the_forward_is_seen_in_that_step():
    rank = PaperRank().begin(PROMPT, new_tokens=3).step(6)
    rank.step(during=lambda: flip(rank.slot("k", 1)))
    assert breach_of(judge_kept([leg("decode", rank)])) == (2, [("k", [0])])


def test_what_has_left_the_window_may_change():
    rank = PaperRank(window=3).begin(PROMPT, new_tokens=3).step(6)
    flip(rank.slot("k", 3))
    assert judge_kept([leg("decode", rank.step())]).breaches == []
    flip(rank.slot("k", 5))
    assert breach_of(judge_kept([leg("decode", rank.step())])) == (3, [("k", [0])])


@pytest.mark.parametrize("damage_at", range(13, 18))
def test_a_chunk_is_kept_to_its_last_token_and_may_change_after_that(monkeypatch, damage_at):
    monkeypatch.setattr(fingerprinter, "RECHECKED_TOKENS", 2)
    rank = PaperRank(room=32, chunk=16).begin(range(12), new_tokens=12).step(12)
    while rank.computed < 20:
        if rank.computed == damage_at:
            flip(rank.slot("k", 5))
        rank.step()
    assert bool(judge_kept([leg("decode", rank)]).breaches) == (damage_at < 16)


def drafting():
    return PaperRank(layout=DRAFTING).begin(PROMPT, new_tokens=6).step(6)


def test_accepted_and_rejected_drafts_and_steps_without_any_keep_the_state():
    rank = drafting().step(draft=1, accept=True).step(draft=2).step(draft=3, accept=True).step()
    assert judge_kept([leg("decode", rank)]).breaches == []


def test_a_step_that_takes_the_state_from_before_the_accepted_draft_is_caught():
    rank = drafting().step(draft=1, accept=True).step(verifies=False)
    step, places = breach_of(judge_kept([leg("decode", rank)]))
    assert (step, [name for name, _ in places]) == (3, ["conv.x", "conv.B", "conv.C", "ssm"])


def test_a_rejected_draft_that_stays_in_the_state_is_caught():
    rank = drafting().step(draft=1, verifies=False).step()
    (breach,) = judge_kept([leg("decode", rank)]).breaches
    assert (breach.step, breach.position, breach.absorbed) == (3, 7, 8)


def test_a_hit_on_the_state_of_a_rejected_draft_is_not_restored():
    def hit(accept):
        source = leg("decode", drafting().step(draft=1, accept=accept))
        tokens = [*PROMPT, 7, 1]
        return restored(source, leg("decode", PaperRank().begin([*tokens, 9], tokens).step()))

    assert (len(hit(True).breaches), len(hit(False).breaches)) == (0, 1)


def decoded(length, damage_at=None, window=None):
    rank = PaperRank(room=2 * length, window=window).begin(range(length), new_tokens=length)
    rank.step(length)
    for step in range(2, length + 1):
        if step == damage_at:
            flip(rank.slot("k", rank.computed - (window or rank.computed) + 1))
        rank.step()
    return judge_kept([leg("decode", rank)])


def test_rechecking_grows_with_the_length_and_not_with_its_square(monkeypatch):
    monkeypatch.setattr(fingerprinter, "RECHECKED_TOKENS", 4)
    assert decoded(80).bytes_compared < 15 * decoded(8).bytes_compared


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("damage_at", [2, 9, 15, 16])
def test_a_long_request_is_rechecked_in_turns_and_nothing_slips(monkeypatch, damage_at, window):
    monkeypatch.setattr(fingerprinter, "RECHECKED_TOKENS", 4)
    (breach,) = decoded(16, damage_at, window).breaches
    assert breach.right_at < damage_at <= breach.step


def test_the_final_state_is_cut_to_the_tokens_that_surely_count():
    rank = PaperRank(layout=DRAFTING).begin(PROMPT, new_tokens=3).step(6).step(draft=1)
    final = rank.recorder.by_tag["tag"].captures["finished"].snapshot
    assert (final.tokens, final.shards[0].start, final.shards[0].stop) == (7, 5, 7)


def test_a_users_request_gives_away_neither_tokens_nor_fingerprints():
    watch = msgspec.structs.replace(WATCH, stages=(), sampled=True)
    rank = PaperRank().begin(PROMPT, PROMPT[:2], new_tokens=2, watch=watch).step(4)
    flip(rank.slot("ssm"))
    decode = leg("decode", rank.step())
    assert [(s.tokens, s.restored, s.written) for s in decode.stints] == [([], [], [])]
    assert breach_of(judge_kept([decode])) == (2, [("ssm", [0])])


def test_a_users_request_holds_only_what_later_steps_are_compared_with():
    def bytes_after(steps, **fields):
        watch = msgspec.structs.replace(WATCH, stages=(), **fields)
        rank = PaperRank().begin(PROMPT, new_tokens=6, watch=watch).step(6)
        for _ in range(steps):
            rank.step()
        return rank.recorder.by_tag["tag"].nbytes

    # A step adds a token's K and V in two heads, counted twice, and replaces the recurrent state.
    growth = bytes_after(5, sampled=True) - bytes_after(4, sampled=True)
    assert growth == 2 * 4 * FINGERPRINT_BYTES < bytes_after(5) - bytes_after(4)


def test_fingerprints_count_against_the_memory_budget():
    watch = msgspec.structs.replace(WATCH, stages=(), memory_budget=100)
    trace = (
        PaperRank().begin(PROMPT, watch=watch).step(3).step(3).recorder.by_tag["tag"].read_trace()
    )
    assert (trace.over_budget, trace.history) == (True, None)


@pytest.mark.gpu
def test_following_a_request_never_waits_for_a_gpu(gpu):
    class Unwaiting(PaperRank):
        def observe(self, hook, *args):
            # A finished copy is read at once, which is no wait.
            with never_synchronizing():
                hook(*args)

    rank = Unwaiting(layout=DRAFTING, device=gpu).begin(PROMPT, new_tokens=4).step(6)
    flip(rank.step(draft=1, accept=True).slot("k"))
    assert breach_of(judge_kept([leg("decode", rank.step())])) == (3, [("k", [0])])


def test_no_fingerprint_is_read_on_the_host_before_the_step_has_ended():
    class Unwaiting(PaperRank):
        def observe(self, hook, *args):
            if hook == self.recorder.life_after_step:
                return hook(*args)
            with never_waiting():
                return hook(*args)

    rank = Unwaiting(layout=DRAFTING).begin(PROMPT, new_tokens=3).step(6).step(draft=1)
    assert judge_kept([leg("decode", rank)]).breaches == []
