import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridkv.connector.control.ticket import (
    Ticket,
    check_identity,
    from_params,
    identity,
    to_params,
)
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.settings import read_settings
from hybridkv.errors import UsageError

TICKET = Ticket("engine", "::1", 5600, "lease", "identity", 40, [[3, 4], [0, 9]])
PARAMS = json.loads(json.dumps(to_params(TICKET)))
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def test_a_ticket_survives_routers():
    assert from_params(PARAMS | {"added_by_a_router": None}) == TICKET
    assert from_params(json.loads(json.dumps(PARAMS), parse_int=float)) == TICKET
    assert from_params(to_params(None)) is None


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("remote_port", 0),
        ("remote_port", None),
        ("remote_host", "a b"),
        ("remote_host", "host\n"),
        ("remote_lease", ""),
        ("remote_num_tokens", -1),
        ("remote_num_tokens", 1.5),
        ("remote_block_ids", [1, 2]),
        ("remote_block_ids", [[2**70]]),
        ("hybridkv_protocol", None),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(LoadFailure, match=field) as raised:
        from_params(PARAMS | {field: value})
    assert raised.value.cause is Cause.BAD_PARAMS


def test_another_protocol_is_named():
    with pytest.raises(LoadFailure, match="protocol version is 1 on P and 2 on D"):
        from_params(PARAMS | {"hybridkv_protocol": 1})


@settings(max_examples=100)
@given(st.sampled_from(sorted(PARAMS)), junk)
def test_junk_gives_a_sound_ticket_or_fails_the_request(field, value):
    try:
        ticket = from_params(PARAMS | {field: value})
    except LoadFailure:
        return
    assert from_params(to_params(ticket)) == ticket


def test_identity_depends_on_all_that_the_state_does():
    tokens = [1, 2, 3]
    identities = [
        identity(tokens),
        identity([1, 2, 4]),
        identity([1, 2, 3, 0]),
        identity(tokens, salt="s"),
        identity(tokens, lora="s"),
        identity(tokens, lora="other"),
        identity(tokens, media=[("image", 0, 2)]),
        identity(tokens, media=[("image", 1, 2)]),
        identity(tokens, media=[("other", 1, 2)]),
        identity(tokens, embeddings=bytes(4)),
    ]
    assert len(set(identities)) == len(identities)
    assert identity((1, 2, 3)) == identities[0]


def test_a_prompt_that_lost_its_media_is_not_taken_for_a_sibling():
    on_p = identity([1, 2], media=[("image", 0, 2)])
    assert from_params(PARAMS | {"remote_identity": on_p}).remote_identity == on_p
    check_identity(on_p, on_p)
    for on_d, cause in [
        (identity([1, 2]), Cause.INCOMPATIBLE),
        (identity([1, 2], media=[("other", 0, 2)]), Cause.OTHER_PROMPT),
        (identity([1, 3]), Cause.OTHER_PROMPT),
    ]:
        with pytest.raises(LoadFailure) as raised:
            check_identity(on_p, on_d)
        assert raised.value.cause is cause


def test_the_config_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("HYBRIDKV_SIDE_CHANNEL_HOST", "[::1]")
    monkeypatch.setenv("HYBRIDKV_SIDE_CHANNEL_PORT", "5600")
    assert read_settings({}).side_channel_port == 5600
    given = read_settings({"side_channel_port": 0})
    assert (given.side_channel_host, given.side_channel_port) == ("::1", 0)
    monkeypatch.setenv("HYBRIDKV_PREFILL_NETWORKS", "[::1]:5600, 192.0.2.0/24")
    assert read_settings({}).prefill_networks == ("[::1]:5600", "192.0.2.0/24")
    assert read_settings({"prefill_networks": []}).prefill_networks == ()


@pytest.mark.parametrize(
    "option",
    [
        {"lease_second": 3},
        {"lease_seconds": 0},
        {"digest": "perhaps"},
        {"side_channel_port": 70_000},
        {"side_channel_host": "0.0.0.0"},
        {"prefill_networks": ["prefill.example"]},
        {"prefill_networks": ["prefill.example:70000"]},
        {"transfer_mode": "shove"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        read_settings(option)


def test_the_plan_and_the_leases_need_neither_torch_nor_vllm():
    code = (
        "import sys, hybridkv.connector.layout.plan, hybridkv.connector.control.lease_server;"
        "sys.exit(bool({'torch', 'vllm'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
