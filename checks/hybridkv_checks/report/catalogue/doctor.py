"""These are the findings of `doctor`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

DOCTOR: dict[Code, Entry] = {
    "package-missing": Entry(
        levels=("error", "warning"),
        meaning="A package or its command is absent.",
        causes="It is a warning if only `serve` or `sweep` needs the package.",
    ),
    "vllm-too-old": Entry(
        levels=("error",),
        meaning="vLLM is older than any supported release.",
    ),
    "vllm-broken": Entry(
        levels=("error",),
        meaning="vLLM cannot be imported.",
    ),
    "nixl-broken": Entry(
        levels=("error",),
        meaning="A NIXL read failed, crashed, hung or gave wrong bytes.",
    ),
    "gpu-unusable": Entry(
        levels=("error",),
        meaning="A GPU cannot be used, or none is found where one was asked for.",
    ),
    "variable-set": Entry(
        levels=("error",),
        meaning="A variable would mislead every engine.",
        causes="`HYBRIDKV_PLANT` is exported, or `HYBRIDKV_HOST` beside a GPU.",
    ),
    "plugin-off": Entry(
        levels=("error",),
        meaning="vLLM would not load the CPU platform.",
    ),
    "cache-unwritable": Entry(
        levels=("error",),
        meaning="Toys and baselines cannot be stored.",
        hint="Set HYBRIDKV_CACHE to a folder that you can write to.",
    ),
    "port-unusable": Entry(
        levels=("error",),
        meaning="A port is taken or blocked, or the host is not this machine.",
    ),
    "engine-unreachable": Entry(
        levels=("error",),
        meaning="A URL takes no connection.",
    ),
    "tls-failed": Entry(
        levels=("error",),
        meaning="A URL gives no trusted connection.",
    ),
    "not-an-engine": Entry(
        levels=("error",),
        meaning="Something else answers at a URL.",
    ),
    "engine-unhealthy": Entry(
        levels=("error",),
        meaning="An engine's health check gives a server error.",
    ),
    "api-key-refused": Entry(
        levels=("error",),
        meaning="The API key is missing or wrong.",
    ),
    "probe-token-refused": Entry(
        levels=("error",),
        meaning="The probe's token is missing or wrong.",
    ),
    "probe-refused": Entry(
        levels=("error",),
        meaning="The probe does not serve.",
        causes="It switched itself off, lacks a flag, or runs on too old a vLLM.",
    ),
    "role-mismatch": Entry(
        levels=("error",),
        meaning="The URLs are swapped, or an engine has no connector.",
    ),
    "engines-unmatched": Entry(
        levels=("error",),
        meaning="The engines share no model name, or two have one engine id.",
    ),
    "connectors-differ": Entry(
        levels=("error", "warning"),
        meaning="The engines run different connectors.",
        causes="It is a warning if hybridkv does not know one of them.",
        hint="Name the same one in each --kv-transfer-config.",
    ),
    "versions-differ": Entry(
        levels=("warning", "error", "gap"),
        meaning="The engines run different versions of vLLM.",
        causes="NixlConnector refuses such a peer.",
    ),
    "settings-differ": Entry(
        levels=("warning", "error", "gap"),
        meaning="The model, a type, the quantization or the drafter differs, or neither TP "
        "divides the other.",
    ),
    "side-channel-on-loopback": Entry(
        levels=("error",),
        meaning="P advertises loopback, and a D is on another machine.",
    ),
    "side-channel-unreachable": Entry(
        levels=("gap",),
        meaning="P's side channel does not answer from here.",
        causes="It may still answer D.",
    ),
    "side-channel-unknown": Entry(
        levels=("gap",),
        meaning="P did not name its side channel, or has it on another machine's loopback.",
    ),
    "version-untested": Entry(
        levels=("warning",),
        meaning="A package's version, or the processor, is untested.",
    ),
    "version-conflict": Entry(
        levels=("warning",),
        meaning="torch or transformers is not what vLLM asks for.",
    ),
    "mooncake-broken": Entry(
        levels=("warning",),
        meaning="Mooncake is installed and does not load.",
    ),
    "shared-memory-small": Entry(
        levels=("warning",),
        meaning="Less than 1 GiB of shared memory is free.",
        hint="Start the container with --shm-size 2g, or mount an emptyDir of medium Memory there.",
    ),
}
