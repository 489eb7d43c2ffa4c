import os
from fnmatch import fnmatch

import pytest
from hypothesis import HealthCheck, settings

from hybridkv.launch import keep_imports
from hybridkv.launch.process import fork_server
from hybridkv.probe.guard import guard

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

OPT_IN = ("gpu", "matrix")
SERVERS = "servers"
# An engine reads these after its fork: vLLM as it builds its routes, and the tests' own connectors.
OUR_VARIABLES = {"VLLM_SERVER_DEV_MODE", "FAULT_FILE", "HYBRIDKV_TEST_GATES", "UNDONE_FIX"}
# How the ids begin of the slow tests that start no server, and so can run beside a pair. All others
# are taken to start one. Those of host/ and toys/ call a small engine with no API server.
WITHOUT_SERVERS = (
    "tests/cli/test_completion.py",
    "tests/compat/test_contract.py",
    "tests/compat/test_known_bugs.py::test_the_command_meets_the_condition",
    "tests/compat/test_other_releases.py::test_what_a_command_lacks",
    "tests/connector/layout/test_attention.py",
    "tests/connector/layout/test_digest.py",
    "tests/connector/layout/test_families.py",
    "tests/connector/test_checksums.py",
    "tests/connector/test_dynamo.py",
    "tests/doctor/test_trials.py",
    "tests/gpu/",
    "tests/host/test_*_kernels.py",
    "tests/host/test_drafts.py",
    "tests/host/test_linear.py",
    "tests/host/test_models.py",
    "tests/host/test_recurrent_models.py",
    "tests/host/test_registry.py",
    "tests/layout/test_command.py",
    "tests/layout/test_large_models.py",
    "tests/release/",
    "tests/released/",
    "tests/report/test_browser.py",
    "tests/report/test_examples.py::test_the_workflow",
    "tests/state/",
    "tests/sweep/test_eval_task.py",
    "tests/tables/test_table_kinds.py",
    "tests/tables/test_tile_kernel.py",
    "tests/toys/",
    "tests/twins/test_engines.py::test_a_model_that_ignores",
)


def pytest_addoption(parser):
    parser.addoption("--cpu-stands-in", action="store_true", help="for `python -m tests.gpu`")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """A run of the whole suite takes two workers, unless -n says otherwise."""
    if wants_two_workers(config):
        config.option.numprocesses = 2
        # torch's threads spin as they wait for each other, on the core that the other worker needs.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    return (yield)


def wants_two_workers(config):
    option = config.option
    return (
        getattr(option, "numprocesses", 0) is None
        and not hasattr(config, "workerinput")
        and config.args_source == config.ArgsSource.TESTPATHS
        and not (option.keyword or option.usepdb or option.capture == "no")
        and not getattr(option, "lf", False)
        # A pair claims most of a GPU's memory.
        and "gpu" not in option.markexpr
        and len(os.sched_getaffinity(0)) > 1
    )


def group_of(item):
    """One worker runs a group, in order. So there is one pair at a time, and a file shares it."""
    is_exempt = any(fnmatch(item.nodeid, f"{start}*") for start in WITHOUT_SERVERS)
    if item.get_closest_marker("slow") and not is_exempt:
        return SERVERS
    return item.nodeid.partition("::")[0]


def pytest_collection_modifyitems(config, items):
    unasked = [name for name in OPT_IN if name not in config.option.markexpr]
    left_out = [item for item in items if any(map(item.get_closest_marker, unasked))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if group_of(item) == SERVERS:
            item.add_marker(SERVERS)
    if hasattr(config, "workerinput"):
        # The longest group starts first.
        items.sort(key=lambda item: group_of(item) != SERVERS)
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.fixture(autouse=True, scope="session")
def imports_are_kept():
    with pytest.MonkeyPatch.context() as patch, keep_imports():
        patch.setattr(
            fork_server, "READ_AFTER_IMPORT", fork_server.READ_AFTER_IMPORT | OUR_VARIABLES
        )
        yield


@pytest.fixture(autouse=True)
def probe_is_on():
    """The guard swallows the errors of hooks, so a test that did not expect one must hear of it."""
    yield
    problem, guard.problem = guard.problem, None
    assert problem is None


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    return "cpu" if pytestconfig.option.cpu_stands_in else "cuda:0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.option.cpu_stands_in:
        import torch

        # A skip would let a GPU job with a broken driver come out green.
        if not torch.cuda.is_available():
            pytest.fail("-m gpu needs a CUDA GPU, and torch finds none.", pytrace=False)
