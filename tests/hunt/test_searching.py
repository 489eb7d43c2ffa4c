import operator
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from hybridkv.launch.planning.flags import Flags
from hybridkv_checks.hunt.case import needs_trust
from hybridkv_checks.hunt.corpus import corpus
from hybridkv_checks.hunt.drawing import Drawer
from hybridkv_checks.hunt.setups import DEFAULT_CONNECTORS, Setup, Space
from hybridkv_checks.hunt.shrinking import shrink, smaller_scripts, smaller_setups
from hybridkv_checks.scenario.default import Writer
from hybridkv_checks.scenario.records import Edges
from tests.cache.test_hits import EAGER, FULL, WINDOW, caches
from tests.hunt.samples import script_of, turn

EDGES = Edges(
    block_sizes=frozenset({16}),
    windows=frozenset({64}),
    chunk=128,
    max_model_len=1024,
    vocab_size=512,
)


CACHES = caches(FULL, WINDOW, offloader=EAGER, block=16, match_unit=16)


def drawn(count, seed=0, edges=EDGES, one_engine=False):
    drawer = Drawer(edges, random.Random(seed), CACHES if one_engine else None)
    for _ in range(count):
        drawer.kept.append(drawer.next())
    return drawer.kept


def chosen(space, count):
    met = Counter()
    for number in range(count):
        setup = space.choose(random.Random(number), met)
        met.update(list(space.meetings(setup)))
        yield setup


@pytest.mark.parametrize("seed", range(5))
def test_the_first_scripts_meet_the_edge_of_a_window(seed):
    assert 64 + 16 - 1 in {one.length for script in drawn(6, seed) for one in script.turns}


@pytest.mark.parametrize("one_engine", [False, True])
def test_every_script_can_be_sent(one_engine):
    scripts = drawn(150, one_engine=one_engine)
    assert not any(flaw for script in scripts for flaw in script.flaws())
    assert max(script.longest() for script in scripts) < EDGES.max_model_len
    assert any(script.needs_one_engine for script in scripts) == one_engine
    assert len(set(scripts)) > 120


def test_a_context_that_holds_next_to_nothing_still_gets_scripts():
    edges = Edges(**{**vars(EDGES), "max_model_len": 8})
    assert max(script.longest() for script in drawn(5, edges=edges)) < 8


def test_pieces_of_one_seed_share_their_tokens():
    rounds = script_of(turn(40, 7), turn(20, 7), turn(20, 8)).to_rounds(512)
    long, short, other = (request.prompt for request in rounds[0].requests)
    assert long[:20] == short != other


def test_each_kind_of_state_meets_each_connector_early_and_no_setup_needs_trust():
    setups = list(chosen(Space(["toy:qwen3.5", "toy:gemma3"], DEFAULT_CONNECTORS, ()), 16))
    assert len({(one.model, one.connector) for one in setups}) == 2 * len(DEFAULT_CONNECTORS)
    assert not any(map(needs_trust, setups))
    assert all(one.config("cpu") for one in setups)


@pytest.mark.parametrize("seed", range(3))
def test_unequal_flags_that_are_refused_take_few_launches(seed):
    space, met, refused = Space(["toy:nemotron-h"], ["nixl"], ()), Counter(), []
    for number in range(14):
        setup = space.choose(random.Random(f"{seed}, {number}"), met)
        met.update(space.credits(setup, has_run=not setup.decode_flags))
        refused += setup.decode_flags
    assert 2 <= len(refused) <= 4


def test_a_pinned_setting_is_never_varied():
    pinned = ("--block-size", "48", "-sc", '{"method": "mtp", "num_speculative_tokens": 4}')
    for setup in chosen(Space(["toy:qwen3.5"], ["nixl"], pinned), 12):
        flags = Flags.of_words([*setup.flags, *setup.prefill_flags, *setup.decode_flags])
        assert flags.value("--block-size") == "48"
        assert flags.json_object("--speculative-config")["num_speculative_tokens"] == 4


def test_a_script_shrinks_to_the_request_that_fails_and_keeps_its_edge():
    def fails(script):
        return any(one.length > 64 and one.length % 16 == 15 for one in script.turns)

    turns = turn(40), turn(127, 1, new_tokens=30, preempt_at=3), turn(9)
    large = script_of(*turns, arrivals=(0, 0, 3))
    small = shrink(large, lambda script: smaller_scripts(script, 16), fails)
    assert small == script_of(turn(79, 1))


def test_a_race_keeps_its_leader():
    def fails(script):
        (wave,) = script.rounds
        is_late = wave.arrivals and wave.arrivals[-1] >= wave.arrivals[0] + 2
        return is_late and script.turns[0].new_tokens >= 8 and script.turns[-1].length == 1

    large = script_of(turn(50, new_tokens=32), turn(9, 1), turn(1, 2), arrivals=(0, 3, 6))
    small = shrink(large, lambda script: smaller_scripts(script, 16), fails)
    assert small == script_of(turn(1, new_tokens=8), turn(1, 2), arrivals=(0, 2))


def test_a_setup_shrinks_to_what_the_fault_needs_and_what_was_pinned():
    needed = "--speculative-config.method=mtp", "--speculative-config.num_speculative_tokens=2"
    flags = ("--no-async-scheduling", *needed, "--dtype=bfloat16")
    large = Setup(model="toy:qwen3.5", connector="nixl+offload", decode_tp=2, flags=flags)
    small = shrink(
        large,
        lambda setup: smaller_setups(setup, ["--dtype", "bfloat16"]),
        lambda setup: "--speculative-config.method" in Flags.of_words(setup.flags),
    )
    words = Flags.of_words([*needed, "--dtype=bfloat16"]).words()
    assert small == replace(large, connector="nixl", decode_tp=1, flags=words)


def test_the_corpus_has_the_prompts_of_the_default_scenario():
    def shape(prompts):
        """Says in which places each prompt agrees with each other one."""
        return [list(map(operator.eq, one, other)) for one in prompts for other in prompts]

    (stored,) = corpus(EDGES, random.Random(0), None)["branches"].to_rounds(1 << 20)
    wide = Writer(Edges(**vars(EDGES) | {"vocab_size": 1 << 20}), random.Random(0))
    written = wide.rounds()["branches"]
    assert shape([r.prompt for r in stored.requests]) == shape([r.prompt for r in written.requests])


def test_a_later_launch_begins_with_the_scenarios_that_earlier_ones_left_out():
    met, names = {}, corpus(EDGES, random.Random(0), CACHES)
    for seed in range(2):
        drawer = Drawer(EDGES, random.Random(seed), CACHES, ["drafts"], met)
        for _ in range(len(names) // 2 + 2):
            drawer.next()
    assert {f"drafts & {name}" for name in names} <= met.keys()
