"""The probe lets staged requests into a real scheduler at their steps, whenever they come."""

import dataclasses
from contextlib import closing

import pytest
from msgspec.structs import replace

from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.hunt.trial import Trial
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.verify.witness import Witness
from tests.hunt.samples import SETUP, script_of, turn


@pytest.mark.slow
def test_each_request_joins_at_its_step(tmp_path):
    def steps_beside_the_leader(arrival):
        """The leader comes last over HTTP, and runs for five steps."""
        turns = turn(3, 1, new_tokens=9), turn(20, 2, new_tokens=5)
        (round_,) = script_of(*turns, arrivals=(arrival, 0)).to_rounds(512)
        round_ = dataclasses.replace(round_, salt="salt")
        with witness.watching(round_, way_of=lambda _: Way(None, engine)) as (joiner, _):
            return sum(step.beside_decoding for step in joiner.legs[1].stints[0].steps)

    setup = replace(SETUP, connector="none", one_engine=True, flags=("--no-async-scheduling",))
    with (
        Trial(setup.config("cpu"), lambda: tmp_path) as trial,
        closing(Probes(trial.start())) as probes,
    ):
        engine, audit = probes.client("decode"), TransferAudit(probes, 1 << 30, ["decode"] * 2)
        witness = Witness(audit, is_routed=False, needs_values=False)
        arrivals = [1, 2, 3, 4, 5, 900] * 2
        assert list(map(steps_beside_the_leader, arrivals)) == [4, 3, 2, 1, 0, 0] * 2
