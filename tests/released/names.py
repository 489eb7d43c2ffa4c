"""Lists the Python names that the first release's manual showed, and describes their signatures.

`python -m tests.released.names` prints signatures.json, when it is run on the released code.
"""

import inspect
import json
import pkgutil
import re

# A class is described by its constructor. A name after the colon may be a member of a class.
NAMES = {
    "hybridkv_checks": """
        verify_transfer Workload load_prompts Prompt diff_captures scan_tables scan_trace
        plan_layout read_layout run_sweep SweepOptions Matrix Matrix.only Matrix.on_model Row
        load_matrix load_suite run_selftest run_doctor Report Check Finding Finding.text
        judge_against write_report load_report write_share
    """,
    "hybridkv_checks.live": """
        watch_traffic Sampling LiveRun LiveRun.watch LiveRun.finish LiveRun.cut_short LiveRun.report
    """,
    "hybridkv_checks.soak.options": "SoakOptions plan_soak",
    "hybridkv_checks.soak.run": "run_soak",
    "hybridkv_cli.main": "main",
    "hybridkv.errors": "HybridKVError UsageError EngineError",
    "hybridkv.launch": """
        PairConfig plan_pair PairPlan.check_connector launch_pair Pair.raise_if_dead Pair.names
        Pair.root_cause Pair.wait find_gpus describe_gpu gpu_needs attach Attached.names
        Deployment.names
    """,
    "hybridkv.launch.across": "launch_across PairAcross.kill PairAcross.start",
    "hybridkv.launch.namespaces": "two_hosts Link.cut Link.heal Link.limit",
    "hybridkv.host": "host_environment preload",
    "hybridkv.toys": "get_toy Toy.build",
    "hybridkv.faults": "FAULTS planting FaultSwitch FaultSwitch.wire FaultSwitch.plant",
    "hybridkv.state": "open_capture Snapshot.values",
}
# Users get these from hybridkv and do not build them, so only what the manual showed must stay.
ATTRIBUTES = {
    "hybridkv.launch:PairPlan": """
        commands tp device connector served_model_name max_model_len vocab_size vllm_version
        vllm_is_tested
    """,
    "hybridkv.launch:Pair": "prefill_url decode_url router_url probe_token logs pids endpoints",
    "hybridkv.launch:Attached": "served_model_name without_probe",
    "hybridkv.launch:GpuNeeds": "apart least",
    "hybridkv.launch.across:PairAcross": "link",
    "hybridkv.faults:Fault": "mechanism command code pattern needs connectors refusal",
    "hybridkv.toys:Toy": "serve_args",
    "hybridkv.state:Capture": "labels snapshot",
    "hybridkv.state:Snapshot": "tokens shards",
}
# vLLM builds these from the names in an engine's flags, so their signatures are its to choose.
BUILT_BY_VLLM = [
    "hybridkv.connector:HybridKVConnector",
    "hybridkv.host.worker:HostWorker",
    "hybridkv.probe.route:ProbeRoute",
    "hybridkv.probe.scheduler:ProbeScheduler",
    "hybridkv.probe.worker:ProbeExtension",
]


def signature_of(name):
    """Gives each parameter's name, kind and default. Annotations may change with a type's home."""
    found = pkgutil.resolve_name(name)
    if not callable(found):
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(found).parameters.values()
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def all_names():
    return [f"{module}:{name}" for module, names in NAMES.items() for name in names.split()]


if __name__ == "__main__":
    print(json.dumps({name: signature_of(name) for name in all_names()}, indent=1))
