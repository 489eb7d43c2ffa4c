"""`--allow` excuses one bug, on its own requests and on hits of what they spoiled."""

import pytest
from msgspec.structs import replace

from hybridkv.compat.known_bugs import PairFacts, Side
from hybridkv.compat.releases import NEWEST
from hybridkv_checks.compare.differences import NullEntry
from hybridkv_checks.compare.evidence import Breach, RuleCheck, WrongHeads
from tests.compare.test_judging import CLEAN, PART, WRONG
from tests.compat.test_bug_matching import judged
from tests.layout.support import NIXL, codes, made_up_plan

WINDOW_EDGE, EDITED = "nixl-window-edge", "nixl-edited-history"
PROMPT = tuple(range(127))
AT_THE_EDGE = replace(CLEAN, prompt_tokens=127, prefilled=127, first_query=126, tokens=PROMPT)
STRUCK = replace(AT_THE_EDGE, null_entries=[NullEntry("D", PART, (63, 64))], paths=["abort"])


def with_window_edge(*requests):
    plan = made_up_plan(family=None, connector=NIXL, window=64, block=64, vllm=f"{NEWEST}.0")
    return judged(*requests, allowed=[WINDOW_EDGE], pair=PairFacts.of_plans(plan, plan))


def restored(role, source):
    places = [WrongHeads(PART, [0], (63, 64))]
    breach = Breach(role=role, step=1, position=126, places=places, source=source)
    return RuleCheck(bytes_compared=1, breaches=[breach])


def hit_of(shared, hit):
    tokens = (*PROMPT, *range(200))[:shared] + (-1,) * (200 - shared)
    sizes = {"prompt_tokens": 200, "prefilled": 200, "first_query": 199, "local_hit": hit}
    return replace(CLEAN, continuation=WRONG, tokens=tokens, **sizes)


@pytest.mark.parametrize(
    ("shared", "hit", "verdict"), [(64, 64, "fail"), (150, 64, "fail"), (150, 128, "pass")]
)
def test_a_later_hit_is_excused_only_if_it_reaches_what_the_bug_spoiled(shared, hit, verdict):
    assert with_window_edge(STRUCK, hit_of(shared, hit)).verdict == verdict


def test_a_hit_on_another_branch_of_a_shared_prefix_is_not_excused():
    assert with_window_edge(STRUCK, hit_of(64, 128)).verdict == "fail"


def test_wrong_bytes_in_a_struck_request_are_no_consequence_of_the_bug():
    report = with_window_edge(replace(STRUCK, transfer=WRONG))
    assert (report.verdict, codes(report)) == ("fail", ["transfer-mismatch"])


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"restored": restored("decode", "load")}, "pass"),
        ({"restored": restored("decode", "hit")}, "fail"),
        ({"restored": restored("decode", "resumption")}, "fail"),
        ({"restored": restored("prefill", "load")}, "fail"),
        ({"null_entries": [NullEntry("P", PART, (63, 64))]}, "fail"),
    ],
)
def test_the_window_edge_explains_only_what_d_loaded(changes, verdict):
    assert with_window_edge(replace(AT_THE_EDGE, **changes)).verdict == verdict


@pytest.mark.parametrize(
    ("role", "source", "verdict"),
    [("prefill", "load", "pass"), ("prefill", "hit", "fail"), ("decode", "load", "fail")],
)
def test_an_edited_history_explains_only_what_p_took_back(role, source, verdict):
    side = Side(vllm=f"{NEWEST}.0", bidirectional=True)
    pair = PairFacts(prefill=side, decode=side, connectors=["nixl"])
    request = replace(CLEAN, edited_history=True, restored=restored(role, source))
    assert judged(request, allowed=[EDITED], pair=pair).verdict == verdict


def test_an_excused_request_covers_no_path():
    assert with_window_edge(STRUCK).evidence["paths"] == {}
