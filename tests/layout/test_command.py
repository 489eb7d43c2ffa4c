"""Whatever the command decides before, or without, importing vLLM."""

import json
import socket
import subprocess
import sys

import pytest

from hybridkv.launch import PairConfig
from hybridkv.launch.planning import devices
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv_checks import plan_layout
from hybridkv_checks.layout import planner, run, setup
from hybridkv_cli.main import main
from tests.layout import configs
from tests.layout.configs import model_folder
from tests.layout.support import codes, made_up_plan


@pytest.fixture(autouse=True)
def no_gpu_and_no_token(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bound_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--decode-tp", "3"], "does not divide"),
        (["--lengths", "0"], "from 1 up"),
        (["--lengths", "99999"], "does not fit"),
        (["--compute-capability", "h100"], "such as 8.0"),
        (["--compute-capability", "9.0", "--device", "cpu"], "--device is cpu"),
        (["--token-file", "token"], "is for running engines"),
        (["--decode", "URL", "--compute-capability", "9.0"], "these run already"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(words, cause, bound_port, capsys, tmp_path):
    assert main(["layout", *(bound_port if word == "URL" else word for word in words)]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_dry_run_shows_each_roles_flags_and_imports_nothing_heavy(tmp_path):
    words = [model_folder(tmp_path, "nano", configs.NANO), "--dry-run", "--json"]
    words += ["--device", "cuda", "--decode-args", "--block-size 32", "--", "--block-size", "128"]
    script = (
        "import sys; from hybridkv_cli.main import main; code = main(['layout', *sys.argv[1:]]);"
        "assert not {'torch', 'vllm'} & sys.modules.keys(); sys.exit(code)"
    )
    shown = json.loads(subprocess.check_output([sys.executable, "-c", script, *words]))
    prefill, decode = (" ".join(command["argv"]) for command in shown["commands"])
    assert "--block-size 128" in prefill
    assert "--block-size 32" in decode
    assert "kv_buffer_device" not in prefill
    assert shown["platform"] == "CUDA at compute capability 9.0"


@pytest.mark.parametrize(
    ("fields", "capability"),
    [
        ({}, None),
        ({"vllm_args": ("--attention-backend", "TRITON_ATTN")}, None),
        ({"decode_args": ("--attention-backend", "FLASH_ATTN")}, (9, 0)),
        ({"vllm_args": ("-ac.backend", "FLASHINFER")}, (9, 0)),
        ({"device": "cuda"}, (9, 0)),
    ],
)
def test_the_host_platform_is_planned_for_unless_a_gpu_is_needed(fields, capability):
    assert setup.set_up(PairConfig(**fields)).capability == capability


def test_one_gpu_is_enough_for_any_tp_and_sets_the_capability(monkeypatch):
    import pynvml

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(devices, "_ask_driver", lambda: (["GPU-1"], ""))
    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetUUID": "GPU-1"}
    answers |= {"DeviceGetHandleByIndex": 0, "DeviceGetCudaComputeCapability": (8, 6)}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    assert setup.set_up(PairConfig(decode_tp=2)).capability == (8, 6)


def test_what_the_host_cannot_build_is_planned_again_for_cuda(monkeypatch, tmp_path):
    def plan_engines(chosen, *_):
        if chosen.capability is None:
            raise planner.NotPlanned("prefill", "no such kernel")
        return dict.fromkeys(("prefill", "decode"), made_up_plan())

    monkeypatch.setattr(run, "plan_engines", plan_engines)
    report = plan_layout(PairConfig(model=model_folder(tmp_path, "conv", configs.SHORT_CONV)))
    assert (report.environment["device"], codes(report)) == ("cuda", ["planned-as-cuda"])
    assert "no such kernel" in report.findings[0].text()


def test_a_planner_that_outlasts_the_timeout_is_ended():
    report = plan_layout(PairConfig(startup_timeout=0.01))
    assert (report.verdict, codes(report)) == ("inconclusive", ["not-planned"])


def test_an_architecture_that_the_host_cannot_run_is_planned_for_a_gpu(tmp_path):
    from hybridkv.launch import PairConfig
    from hybridkv_checks.layout.setup import set_up

    config = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert set_up(PairConfig(model=str(tmp_path), device="cpu")).capability
