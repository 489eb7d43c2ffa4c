import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hybridkv.errors import UsageError
from hybridkv.toys import TOY_NAMES
from tests.launch.support import CONFIG, write_model


@pytest.mark.parametrize(
    ("name", "message", "hint"),
    [
        ("toy:granit", "Unknown model toy:granit", "Did you mean toy:granite?"),
        ("granite", "Unknown model granite", "Did you mean toy:granite?"),
        ("./no/such/folder", "does not exist", ""),
        (__file__, "is a file", "config.json"),
    ],
)
def test_an_unknown_model_is_refused(plan_for, name, message, hint):
    with pytest.raises(UsageError, match=message) as error:
        plan_for(model=name)
    assert hint in error.value.hint


@pytest.mark.parametrize("toy", TOY_NAMES)
def test_every_toy_takes_tp_2_and_not_3(plan_for, toy):
    assert plan_for(model=f"toy:{toy}", decode_tp=2).config.decode_tp == 2
    heads = "heads" if toy == "mamba2" else "attention heads"
    with pytest.raises(UsageError, match=rf"--decode-tp 3 does not divide the \d+ {heads}"):
        plan_for(model=f"toy:{toy}", decode_tp=3)


@pytest.mark.parametrize(
    ("config", "tp", "problem"),
    [
        ({}, 4, None),
        ({"mamba_n_groups": 1}, 4, None),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 3, "4 KV heads"),
        ({"mamba_num_heads": 6}, 4, "6 Mamba heads"),
        ({"n_groups": 2}, 4, "2 Mamba B/C groups"),
        ({"text_config": {"linear_num_key_heads": 2}}, 4, "2 Gated DeltaNet key heads"),
    ],
)
def test_tp_must_divide_what_vllm_cannot_copy(plan_for, model, config, tp, problem):
    write_model(model, **config)
    if problem is None:
        assert plan_for(prefill_tp=tp).config.prefill_tp == tp
    else:
        with pytest.raises(UsageError, match=f"--prefill-tp {tp} does not divide the {problem}"):
            plan_for(prefill_tp=tp)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "has no config.json"),
        ("model.safetensors", "has no weights"),
        ("tokenizer.json", "has no tokenizer"),
    ],
)
def test_a_missing_file_is_named(plan_for, model, name, message):
    (model / name).unlink()
    with pytest.raises(UsageError, match=message):
        plan_for()


@pytest.mark.parametrize("kept", [0, 4, 12, -1])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_off_file_is_named(plan_for, model, name, kept):
    path = model / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=f"{name} is cut off"):
        plan_for()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not a safetensors file"),
    ],
)
def test_something_else_in_place_of_the_weights_is_named(plan_for, model, content, message):
    (model / "model.safetensors").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        plan_for()


def test_a_missing_shard_is_named(plan_for, model):
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match=r"model-2\.safetensors is missing"):
        plan_for()


def test_a_cut_off_torch_checkpoint_is_named(plan_for, model):
    (model / "model.safetensors").unlink()
    path = model / "pytorch_model.bin"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", bytes(100))
    plan_for()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match=r"pytorch_model\.bin is cut off"):
        plan_for()


def test_files_that_the_flags_replace_are_not_needed(plan_for, model):
    (model / "model.safetensors").unlink()
    (model / "tokenizer.json").unlink()
    assert plan_for(vllm_args=["--load-format", "dummy", "--tokenizer", "x"]).vocab_size == 100


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = json.dumps(CONFIG).encode()
        refusals = {"gone": (404, "RepoNotFound"), "gated": (403, "GatedRepo")}
        status, code = refusals.get(self.path.split("/")[2], (200, ""))
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": '"1"'}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def point_hub_at(tmp_path, monkeypatch):
    from huggingface_hub import constants

    def point(port):
        url = f"http://127.0.0.1:{port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return point


def test_a_hub_model_is_checked_from_its_config_and_then_from_the_cache(plan_for, point_hub_at):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_hub_at(server.server_port)
        with pytest.raises(UsageError, match="Unknown model org/gone: there is no such folder"):
            plan_for(model="org/gone")
        with pytest.raises(UsageError, match="org/gated is gated"):
            plan_for(model="org/gated")
        assert plan_for(model="org/model").max_model_len == 2048
        server.shutdown()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_hub_at(deaf.getsockname()[1])
        with pytest.raises(UsageError, match="8 attention heads of org/model"):
            plan_for(model="org/model", decode_tp=3)
        with pytest.raises(UsageError, match=r"org/other: .* not cached.*refused"):
            plan_for(model="org/other")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["DeepseekV4ForCausalLM"]}, "compressed tokens"),
        ({"architectures": ["InklingForConditionalGeneration"]}, "FlashAttention 4"),
        ({"architectures": ["Glm5NextForCausalLM"], "text_config": {"index_topk": 8}}, "pools"),
        (
            {"architectures": ["Nemotron4ForConditionalGeneration"], "index_topk": 8},
            "`index_topk`",
        ),
    ],
)
def test_a_model_that_the_host_cannot_run_is_refused_with_the_cause(
    plan_for, config, cause, tmp_path
):
    with pytest.raises(UsageError, match=f"needs a GPU: .*{cause}"):
        plan_for(model=str(write_model(tmp_path / "model", **config)))
