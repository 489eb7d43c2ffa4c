import pytest

from hybridkv.client import logs


def traceback(prefix, *ending, statement="fail()"):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f']
    return [prefix + line for line in (*lines, f"    {statement}", "    ^^^^^^", *ending)]


CORE = "(EngineCore pid=2) ERROR 12-25 07:12:29 [core.py:1808] "
WORKER = "\x1b[0;36m(Worker_TP1 pid=3)\x1b[0;0m ERROR 12-25 07:12:29 [executor.py:12] "
SERVER = "(APIServer pid=1) "
ECHO = traceback(SERVER, "RuntimeError: Engine core initialization failed. See root cause above.")
INVALID = "pydantic_core._pydantic_core.ValidationError: 1 validation error for {}Config"
DUPLICATE = "ValueError: Duplicate layer name: model.layers.0.mixer"


@pytest.fixture
def log(tmp_path):
    def write(lines):
        path = tmp_path / "engine.log"
        path.write_bytes(b"\xff\n" + "\n".join(lines).encode() + b"\n")
        return path

    return write


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["INFO 12-25 07:12:29 [a.py:1] ValueError: only quoted"], None),
        (ECHO, None),
        (traceback(CORE, "torch.OutOfMemoryError: 2 GiB") + ECHO, "OutOfMemoryError: 2 GiB"),
        (traceback(CORE, "KeyError: 1") + traceback(CORE, "KeyError: 2"), "KeyError: 2"),
        (traceback(WORKER, "AssertionError", statement="assert a"), "AssertionError at `assert a`"),
        (
            [
                line
                for both in zip(traceback(WORKER, "ValueError: mine"), ECHO, strict=True)
                for line in both
            ],
            "ValueError: mine",
        ),
        ([CORE + "the lease ran out", *ECHO], "the lease ran out"),
        ([CORE + "Worker 1 died unexpectedly", *ECHO], "Worker 1 died unexpectedly"),
        (["Fatal Python error: Aborted", *ECHO], "Fatal Python error: Aborted"),
        (
            traceback(CORE, "ValueError: the reason")
            + traceback(SERVER, "vllm.exceptions.GenerationError: Internal server error"),
            "ValueError: the reason",
        ),
    ],
)
def test_the_root_cause_is_the_latest_error_that_is_no_echo(log, lines, cause):
    assert logs.root_cause(log(lines)) == cause


def test_errors_before_an_offset_are_ignored(log):
    path = log(traceback(CORE, "ImportError: optional"))
    assert logs.root_cause(path, since=path.stat().st_size) is None


@pytest.mark.parametrize(
    ("lines", "refusal"),
    [
        (["usage: vllm", "vllm serve: error: argument --dtype: bad"], "argument --dtype: bad"),
        (
            traceback(
                SERVER,
                INVALID.format("Scheduler"),
                "  Value error, too many. [type=value_error, input_value=...]",
                "    For further information visit the manual",
            ),
            "too many.",
        ),
        (traceback(SERVER, INVALID.format("Vllm"), "  Value error, the connector declines"), None),
        (
            traceback(SERVER, INVALID.format("Vllm"), "  Value error, --a needs --b"),
            "--a needs --b",
        ),
        (traceback(CORE, "ValueError: No common block size for 7"), "No common block size for 7"),
        (traceback(CORE, "ValueError: no memory"), None),
        (traceback(SERVER, "AttributeError: Class A not found in b"), "Class A not found in b"),
        (traceback(CORE, DUPLICATE), None),
        (
            [
                CORE + '  File "vllm/v1/worker/gpu/spec_decode/utils.py"',
                *traceback(CORE, DUPLICATE),
            ],
            f"the model has no drafter for the method of --speculative-config ({DUPLICATE}).",
        ),
    ],
)
def test_a_refusal_of_settings_is_told_from_other_failures(log, lines, refusal):
    assert logs.refusal(log(lines)) == refusal


def test_each_stage_is_named_once_even_if_its_line_arrives_in_pieces(tmp_path):
    path = tmp_path / "engine.log"
    reader = logs.StageReader(path)
    stages = []
    for piece in ("Starting to lo", "ad model\n", "Starting to load model\n"):
        with path.open("a") as file:
            file.write(piece)
        stages.append(list(reader.new_stages()))
    assert stages == [[], ["loading weights"], []]
