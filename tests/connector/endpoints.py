"""A request for each endpoint of vLLM that passes `kv_transfer_params` on.

/cohere/v2/chat needs Cohere's SDK and is left out. Like /v1/messages, it becomes a chat.
"""

import secrets

from tests.connector.engines import prompt

BATCH = "/v1/chat/completions/batch"
# vLLM serves /inference/v1/generate only with this.
FLAG = "--enable-scale-out"
_GREEDY = {"max_tokens": 6, "temperature": 0}


def text():
    return "".join(chr(ord("a") + token % 26) for token in prompt(60))


def _chat(content):
    return [{"role": "user", "content": content}]


BODIES = {
    "/v1/completions": lambda text: {"prompt": text, **_GREEDY},
    "/v1/chat/completions": lambda text: {"messages": _chat(text), **_GREEDY},
    BATCH: lambda text: {"messages": [_chat(text), _chat(text[::-1])], **_GREEDY},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 6, "temperature": 0},
    "/v1/messages": lambda text: {"messages": _chat(text), **_GREEDY},
    "/inference/v1/generate": lambda text: {
        "token_ids": list(text.encode()),
        "sampling_params": _GREEDY,
    },
    "/invocations": lambda text: {"messages": _chat(text), **_GREEDY},
}


def _generated(value):
    """The texts and tokens in a reply of any shape."""
    if isinstance(value, list):
        return [found for item in value for found in _generated(item)]
    if not isinstance(value, dict):
        return []
    own = [value[key] for key in ("text", "content") if isinstance(value.get(key), str)]
    return own + (value.get("token_ids") or []) + _generated(list(value.values()))


def answer(engines, url, path, body):
    body = body | {"model": engines.pair.plan.served_model_name}
    response = engines.http.post(url + path, json=body)
    assert response.status_code == 200, (response.text, engines.refusals()[-1:])
    return _generated(response.json())


def assert_works(engines, path, loads):
    """Through the router, state moves, no lease is left, and the answer is D's own."""
    body = BODIES[path](text())
    with (
        engines.released(),
        engines.counting("hybridkv_failures_total", 0),
        engines.counting("hybridkv_load_seconds_count", loads),
    ):
        routed = answer(engines, engines.pair.router_url, path, body)
    assert routed
    assert routed == answer(engines, engines.d, path, body | {"cache_salt": secrets.token_hex(8)})
