"""Made-up plans for the tests that need no vLLM, and many real ones for one import."""

from dataclasses import replace

from hybridkv.probe.cache_plan.records import CachePlan, ConnectorInfo, Group, Page, PagePart
from hybridkv_checks.layout.planner import plan_commands
from hybridkv_checks.layout.run import layout_report

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
BUNDLED = ConnectorInfo(name="bundled", options={"digest": True, "transfer_mode": "pull"})
NIXL = ConnectorInfo(
    name="nixl",
    options={
        "enforce_handshake_compat": True,
        "enable_permute_local_kv": False,
        "host_buffer": False,
    },
)


def plan_all(commands, capability, log_dir):
    """`commands` has a command under each name."""
    named = [replace(command, role=name) for name, command in commands.items()]
    return plan_commands(named, capability, log_dir, timeout=300)


def report_of(prefill, decode=None, lengths=()):
    return layout_report({"prefill": prefill, "decode": decode or prefill}, lengths, {}, [])


def codes(report):
    return [finding.code for finding in report.findings]


def _part(name, dtype, values, offset, total_heads, tp):
    heads, item = max(total_heads // tp, 1), _ITEM_BYTES[dtype]
    return PagePart(
        name=name,
        dtype=dtype,
        item_bytes=item,
        axes=("head", "token" if name in "kv" else "value"),
        shape=(heads, values),
        offset=offset,
        strides=(values * item, item),
        bytes=heads * values * item,
        live_bytes=heads * values * item,
        heads=heads,
        total_heads=total_heads,
    )


def _group(kind, family, layer, block, kernel, parts, page_bytes, backend, window=None):
    sizes = {
        "layers": (layer,),
        "kernel_block_size": kernel,
        "page_bytes": page_bytes,
        "padding_bytes": page_bytes - sum(part.bytes for part in parts),
    }
    page = Page(family=family, backend=backend, parts=tuple(parts), **sizes)
    return Group(
        kind=kind,
        manager="SomeManager",
        block_size=block,
        window=window,
        transferred=True,
        pages=(page,),
        **sizes,
    )


def made_up_plan(
    *,
    tp=1,
    block=64,
    kernel=None,
    state_block=None,
    family="Mamba2",
    groups=4,
    kv_heads=4,
    kv="bfloat16",
    ssm="bfloat16",
    window=None,
    backend="FLASH_ATTN",
    **fields,
):
    """One attention layer with heads of 32, overlaid by one recurrent layer of `family`."""
    halves = [_part(name, kv, block * 32, at, kv_heads, tp) for name, at in (("k", 0), ("v", 64))]
    page = sum(part.bytes for part in halves)
    kind = "sliding-window" if window else "full-attention"
    made = [
        _group(
            kind,
            "attention",
            "layers.0.attn",
            block,
            kernel or block,
            halves,
            page,
            backend,
            window,
        )
    ]
    if family:
        parts = []
        for name, dtype, values, heads in (
            ("conv.x", "bfloat16", 24, 12),
            ("conv.B", "bfloat16", 12, groups),
            ("conv.C", "bfloat16", 12, groups),
            ("ssm", ssm, 128, 12),
        ):
            parts.append(_part(name, dtype, values, sum(p.bytes for p in parts), heads, tp))
        size = state_block or block
        made.append(_group("recurrent", family, "layers.1.mixer", size, size, parts, page, "SSM"))
    defaults = {
        "model": "made-up",
        "architecture": "MadeUp",
        "vllm": "0.35.0",
        "platform": "cuda",
        "compute_capability": "9.0",
        "max_model_len": 4096,
        "prefix_caching": True,
        "recomputed_tokens": 1,
        "memory_order": "LBHNC",
        "conv_order": "DS",
        "num_blocks": None,
        "block_bytes": page,
        "overlays": (("layers.0.attn", "layers.1.mixer"),) if family else (),
        "borrowed": {},
        "connector": BUNDLED,
    }
    return CachePlan(tp=tp, kv_heads=kv_heads, groups=tuple(made), **defaults | fields)
