from types import SimpleNamespace

import pytest

from hybridkv.probe.capture.members import transferred_tokens


def connector(member):
    """A list is a MultiConnector that chose its first member."""
    if isinstance(member, str):
        return type(member, (), {})()
    members = [connector(one) for one in member]
    return SimpleNamespace(sub_connectors=members, _requests_to_connector={"request": 0})


@pytest.mark.parametrize(
    ("members", "is_cache"),
    [
        (["LMCacheConnectorV1", "NixlConnector"], True),
        (["LMCacheMPConnector", ["NixlPullConnector"]], True),
        (["MooncakeStoreConnector", "OwnConnector"], True),
        ([["OffloadingConnector"], "OwnConnector"], True),
        (["NixlConnector", "LMCacheConnectorV1"], False),
        (["MooncakeConnector", "NixlConnector"], False),
        (["OwnConnector", "OffloadingConnector"], False),
        ("LMCacheConnectorV1", False),
    ],
)
def test_a_hit_in_a_store_is_no_transfer(members, is_cache):
    assert transferred_tokens(connector(members), "request", 100) == (0 if is_cache else 100)


@pytest.mark.parametrize(
    ("shares", "moved"),
    [([(0, 100)], 0), ([(1, 100)], 100), ([(0, 64), (1, 36)], 36), ([(1, 64), (0, 36)], 0)],
)
def test_of_a_load_that_members_share_only_an_end_from_prefill_is_a_transfer(shares, moved):
    loads = [
        SimpleNamespace(connector_index=index, load_range=SimpleNamespace(num_tokens=tokens))
        for index, tokens in shares
    ]
    multi = connector(["OffloadingConnector", "NixlConnector"])
    multi._requests_to_connector = {}
    multi._load_plans = {"request": SimpleNamespace(assignments=loads)}
    assert transferred_tokens(multi, "request", 100) == moved
