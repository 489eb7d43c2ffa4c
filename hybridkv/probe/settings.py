"""What a `vllm serve` command needs in order to carry the probe. Imports nothing heavy."""

TOKEN_VARIABLE = "HYBRIDKV_PROBE_TOKEN"
PORT_VARIABLE = "HYBRIDKV_PROBE_PORT"
HOST_VARIABLE = "HYBRIDKV_PROBE_HOST"
SCHEDULER_CLASS = "hybridkv.probe.scheduler.ProbeScheduler"


def probe_flags() -> list[str]:
    """The probe uses flags, since naming a plugin in VLLM_PLUGINS would switch off all others."""
    return [
        *("--worker-extension-cls", "hybridkv.probe.worker.ProbeExtension"),
        *("--scheduler-cls", SCHEDULER_CLASS),
        *("--middleware", "hybridkv.probe.route.ProbeRoute"),
    ]


def probe_environment(token: str) -> dict[str, str]:
    return {TOKEN_VARIABLE: token}
