"""Equal bytes of an 8-bit cache stand for other values under another scale, opaque or not."""

from types import SimpleNamespace

from tests.host.forking import on_host


@on_host
def test_opaque_attention_is_compared_only_under_equal_scales():
    import torch

    from hybridkv.probe.capture import layers
    from hybridkv.state.diff import Differ
    from tests.state.test_families import attention, numbered, state

    def opaque(dtype=torch.uint8, setting="fp8", k_scale=1.0, v_scale=1.0):
        layer = attention(numbered(4, 2, 4, 8, dtype=dtype), setting, "UNKNOWN", k_scale)
        layer.module._v_scale.fill_(v_scale)
        layer.module.get_attn_backend = lambda: layer.module.attn_backend
        found = layers.Survey()
        runner = SimpleNamespace(cache_config=SimpleNamespace(cache_dtype=setting))
        layers._split(found, layer, None, runner)
        assert found.kinds == {"layer": "opaque"}
        return state(found.parts)

    same = Differ(opaque(k_scale=0.5), opaque(k_scale=0.5)).diff()
    assert (same.bytes_compared, same.differences, same.uncovered) == (64, [], [])
    for scale in ("k_scale", "v_scale"):
        diff = Differ(opaque(), opaque(**{scale: 0.5})).diff()
        assert diff.bytes_compared == 0
        assert "0.5" in diff.uncovered[0]
    # No kernel applies a scale to 16-bit values.
    wide = Differ(opaque(torch.bfloat16, "auto"), opaque(torch.bfloat16, "auto", 0.5)).diff()
    assert (wide.bytes_compared, wide.uncovered) == (128, [])
