import pytest

from tests.host.forking import on_host

pytestmark = pytest.mark.slow


@on_host
def test_ring_buffers_follow_other_rules():
    from types import SimpleNamespace

    from vllm.v1.core import single_type_kv_cache_manager as managers

    from hybridkv.probe.tables.layout import _describe

    group = SimpleNamespace(manager_cls=managers.CircularBufferManager, block_size=16)
    table, pages = _describe(None, 0, group, SimpleNamespace(layer_names=["ring"]))
    assert (table.kind, pages) == ("other", None)
    assert "CircularBufferManager" in table.unchecked["entries"]
