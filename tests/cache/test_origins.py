"""Wrong restored state is traced to its store, to its load, or to other tokens."""

import pytest
import torch

from hybridkv.probe.history.fingerprinter import poison_fingerprint
from hybridkv.state.values import POISON_BYTE
from hybridkv_checks.compare.history import ComputedState
from tests.compare.paper_rank import PaperRank, leg

PROMPT = [11, 12, 13, 14, 15, 16]


def loaded(damage=lambda _: None, restored=PROMPT[:4]):
    rank = PaperRank().begin(PROMPT, restored)
    damage(rank.slot("v", 2))
    one = leg("alone", rank.step(2))
    one.stints[0].admission.offloaded = 4
    one.ranks[0].poison = [poison_fingerprint(paged) for paged in rank.parts]
    return one


def origin(*loads, namespace="", other_prompt=PROMPT):
    computed = ComputedState()
    for tokens in (PROMPT, other_prompt):
        computed.add(leg("alone", PaperRank().begin(tokens).step(4).step(2)))
    for one in loads:
        computed.add(one, namespace)
    (breach,) = computed.judge_restored(loads[:1], namespace).breaches
    assert breach.source == "offloader"
    return breach.origin


def add(number):
    return lambda values: values.add_(number)


@pytest.mark.parametrize(
    ("second", "cause"),
    [(add(1), "stored-wrongly"), (add(2), "loaded-wrongly"), (add(0), "loaded-wrongly")],
)
def test_a_second_load_tells_a_store_from_a_load(second, cause):
    assert origin(loaded(add(1)), loaded(second)).cause == cause


def test_one_load_alone_is_blamed_on_neither():
    assert origin(loaded(add(1))) is None


def test_poison_is_a_load_that_never_wrote():
    def poison(values):
        values.view(torch.uint8).fill_(POISON_BYTE)

    assert origin(loaded(poison), loaded(poison)) == ("loaded-wrongly", "The load never wrote it.")


def test_the_state_of_another_prompt_or_salt_is_named():
    other = [11, 12, 99, 14, 15, 16]
    found = origin(loaded(restored=other[:4]), other_prompt=other)
    assert found == ("other-tokens", "It is the state of token 2 of another prompt.")
    assert "another cache salt" in origin(loaded(), namespace="mine").evidence
