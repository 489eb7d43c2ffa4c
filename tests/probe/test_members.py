from types import SimpleNamespace

import pytest

from hybridkv.probe.capture.members import loads_from_a_cache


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
    assert loads_from_a_cache(connector(members), "request") == is_cache
