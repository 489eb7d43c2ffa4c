import itertools
import json
from collections import Counter

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv_checks.soak.options import SoakOptions, longest_timer, plan_soak
from hybridkv_checks.soak.workload import Mix


def plan(**fields):
    return plan_soak(PairConfig(device="cpu", **fields), SoakOptions())


def flag(plan, role, name):
    argv = next(command.argv for command in plan.commands if command.role == role)
    return argv[argv.index(name) + 1]


def test_the_users_settings_win_and_lengthen_the_cut():
    transfer = json.dumps({"kv_connector_extra_config": {"lease_seconds": 45}})
    made = plan(
        connector="bundled-push",
        vllm_args=["--kv-transfer-config", transfer],
        decode_args=["--num-gpu-blocks-override", "77"],
    )
    extra = made.transfer_of("prefill")["kv_connector_extra_config"]
    assert extra.items() >= {"transfer_mode": "push", "read_timeout_seconds": 5}.items()
    assert longest_timer(made) == 45
    pools = [flag(made, role, "--num-gpu-blocks-override") for role in ("prefill", "decode")]
    assert pools == ["120", "77"]


def test_nixl_gets_its_own_short_lease():
    made = plan(connector="nixl")
    assert made.transfer_of("prefill")["kv_connector_extra_config"] == {"kv_lease_duration": 6}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: SoakOptions(requests=10), "--requests must be from 300"),
        (lambda: SoakOptions(pool_blocks=0), "--pool-blocks"),
        (lambda: SoakOptions(patience=float("nan")), "--patience"),
        (lambda: plan(prefills=2), "one prefill engine"),
        (lambda: plan(connector="mooncake"), "Mooncake"),
        (lambda: Mix(1088, 1024, 500, seed=0), "needs a context of 2784"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(UsageError, match=words):
        make()


@pytest.mark.parametrize("requests", [300, 1999, 10_000])
def test_the_calm_rounds_alone_send_what_was_asked(requests):
    options = SoakOptions(requests=requests)
    assert options.calm_round * options.phases.count("calm") >= requests
    assert options.phases[0] == options.phases[-1] == "calm"


def test_the_update_comes_last_and_changes_no_round_before_it():
    whole, without = SoakOptions(), SoakOptions(update=False)
    update = ["update-decode", "mixed", "update-prefill", "updated", "calm"]
    assert (whole.phases, whole.calm_round) == (without.phases + update, without.calm_round)


def test_repeated_prompts_can_hit_only_their_own_earlier_blocks():
    mix = Mix(64, 1024, 500, seed=0)
    first, again = ([(it.case, it.salt) for it in mix.repeated()] for _ in range(2))
    assert first == again and all(len(case.tokens) > 64 for case, _ in first)
    assert len({tuple(case.tokens[:64]) for case, _ in first}) == len(first) > 1


def test_the_mix_is_seeded_and_only_shared_prefixes_share_a_salt():
    def draw(seed):
        return list(itertools.islice(Mix(64, 1024, 500, seed).mixed(), 300))

    def prompts(seed):
        return [request.case.tokens for request in draw(seed)]

    assert prompts(1) == prompts(1) != prompts(2)
    salts = Counter(request.salt for request in draw(1))
    assert {request.kind for request in draw(1) if salts[request.salt] > 1} == {"shared-prefix"}
