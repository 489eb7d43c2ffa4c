"""vLLM's endpoints, as its source has them, against the ones whose ids the connector knows."""

import importlib.util
import re
from pathlib import Path

# The others build their sampling parameters without `kv_transfer_params`, so D computes the prompt.
PASS_PARAMETERS_ON = {
    "openai/chat_completion/batch_serving.py": 'f"{request_id}_{i}"',
    "openai/chat_completion/serving.py": 'f"chatcmpl-{',
    "openai/completion/serving.py": 'f"{request_id}-{i}"',
    "openai/responses/serving.py": 'f"{request_id}_{sub_request}"',
    "scale_out/token_in_token_out/serving.py": 'f"generate-tokens-{',
}
OTHERS = {
    "generate/beam_search/online.py",
    "generate/generative_scoring/serving.py",
    "generate/label_reads.py",
    "openai/decisions/strategies.py",
    "speech_to_text/base/serving.py",
    "speech_to_text/realtime/connection.py",
}


def test_vllm_has_no_endpoint_that_generates_under_an_unknown_id():
    root = Path(importlib.util.find_spec("vllm").origin).with_name("entrypoints")
    sources = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}
    generating = {name for name, text in sources.items() if re.search(r"client\.generate\(", text)}
    assert generating - OTHERS == set(PASS_PARAMETERS_ON)
    assert [name for name, form in PASS_PARAMETERS_ON.items() if form not in sources[name]] == []
    assert [name for name in OTHERS if "kv_transfer_params" in sources.get(name, "")] == []
