import math
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from hybridkv.probe.guard import SWITCHED_OFF, Refusal
from hybridkv.probe.protocol import ProbeOff, read_answers, refused
from hybridkv.state.diff import Differ
from hybridkv_checks.soak.states import StateSample, StateSampler, compare_digests
from tests.state.pools import damaged, healthy


def test_equal_state_is_compared_whole():
    sample = compare_digests(healthy(), healthy(), local_hit=0)
    assert (sample.damage, sample.blind_spot) == ([], "")
    assert sample.bytes_compared == Differ(healthy(), healthy()).diff().bytes_compared > 0


def test_one_changed_head_is_damage():
    arrived = damaged(lambda truth: truth["ssm"][2].add_(0.5))
    (line,) = compare_digests(healthy(), arrived, local_hit=0).damage
    assert line.startswith("The digests differ in ssm")


def test_nan_on_both_sides_is_damage():
    both = damaged(lambda truth: truth["ssm"][2].fill_(math.nan))
    assert "NaN" in compare_digests(both, both, local_hit=0).damage[0]


def test_recurrent_state_of_another_token_is_not_passed_over():
    prefilled = replace(healthy(), tokens=healthy().tokens + 1)
    assert "another token" in compare_digests(prefilled, healthy(), local_hit=0).blind_spot


def states_that_refuse(reason):
    def refuse(*_):
        read_answers(msgspec.msgpack.encode([refused(Refusal(reason))]), None, "decode")

    states = StateSampler.__new__(StateSampler)
    states._probes = {"decode": SimpleNamespace(trace=refuse, release=refuse)}
    return states


def test_a_lost_capture_is_a_missed_sample_and_a_probe_that_is_off_ends_the_run():
    assert states_that_refuse("it holds no arrived state").compare("tag") == StateSample()
    with pytest.raises(ProbeOff):
        states_that_refuse(f"{SWITCHED_OFF} after an error").compare("tag")
