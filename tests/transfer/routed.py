"""Requests that go through vllm-router, as a sweep sends them."""

from concurrent.futures import ThreadPoolExecutor

import httpx


def audit_requests(pair, audit, bodies, *, capture=True, in_flight=1, headers=None):
    """Returns each request's outcome."""

    def send(number, body):
        audited = audit.watch(capture=capture)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": pair.plan.served_model_name, "max_tokens": 2, **body, **audited.fields}
        httpx.post(pair.router_url + path, json=body, headers=headers, trust_env=False, timeout=100)
        return audit.judge(audited, number, "routed")

    with ThreadPoolExecutor(in_flight) as pool:
        return list(pool.map(send, range(len(bodies)), bodies))
