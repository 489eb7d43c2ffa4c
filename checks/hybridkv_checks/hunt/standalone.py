"""Sends a few requests to vLLM, and holds each answer against a run with no cache or transfer.

It exits with 1 if any logprob differs by more than --tolerance. It needs only Python.
"""

import argparse
import json
import queue
import random
import secrets
import sys
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Each prompt is a list of seeds and lengths, from which its tokens are drawn.
ROUNDS: list[Any] = []


def post(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)


def tokens_of(pieces: list[dict[str, int]], vocab_size: int) -> list[int]:
    ids = range(int(vocab_size * 0.05), vocab_size - int(vocab_size * 0.05))
    return [t for one in pieces for t in random.Random(one["seed"]).choices(ids, k=one["length"])]


def converse(options: Any, talk: list[Any], salt: str, steps: queue.Queue[bool]) -> list[Any]:
    """Returns each turn's prompt, its answer, and the logprobs of that answer."""
    said: list[Any] = []
    ticket: Any = None
    for turn in talk:
        prompt = tokens_of(turn["prompt"], options.vocab_size)
        if turn.get("follows"):
            prompt = said[-1][0] + said[-1][1][turn.get("dropped", 0) :] + prompt
        body: dict[str, Any] = {"prompt": prompt, "cache_salt": salt + turn.get("salt", "")}
        if options.prefill:
            asks = dict(ticket or {}) if turn.get("follows") else {}
            asks |= {"do_remote_decode": True, "do_remote_prefill": False}
            reply = post(options.prefill, body | {"max_tokens": 1, "kv_transfer_params": asks})
            body["kv_transfer_params"] = json.load(reply)["kv_transfer_params"]
        body |= {"max_tokens": turn.get("new_tokens", 2), "logprobs": 0}
        # Only a streamed answer says when it has begun, and only a whole one has D's ticket.
        if turn is talk[-1]:
            lines = post(options.url, body | {"stream": True})
            replies = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        else:
            replies = (json.load(whole) for whole in [post(options.url, body)])
        answer, logprobs = [], []
        for part in replies:
            steps.put(True)
            ticket = part.get("kv_transfer_params")
            answer += part["choices"][0]["token_ids"]
            logprobs += part["choices"][0]["logprobs"]["token_logprobs"]
        said.append((prompt, answer, logprobs))
    steps.put(False)
    return said


def send(options: Any, round_: dict[str, Any], salt: str) -> list[Any]:
    """A client cannot see an engine's steps, so it counts the tokens of the first answer."""
    talks = round_["conversations"]
    arrivals = round_.get("arrivals", [0] * len(talks))
    leader: queue.Queue[bool] = queue.Queue()
    with ThreadPoolExecutor(len(talks) if "arrivals" in round_ else 1) as pool:
        sent: list[Future[list[Any]]] = []
        step, is_answering = min(arrivals), True
        for arrival, talk in sorted(zip(arrivals, talks, strict=True), key=lambda one: one[0]):
            while is_answering and step < arrival:
                step, is_answering = step + 1, leader.get(timeout=600)
            sent.append(
                pool.submit(converse, options, talk, salt, queue.Queue() if sent else leader)
            )
        return [turn for talk in sent for turn in talk.result()]


def largest_error(url: str, prompt: list[int], answer: list[int], logprobs: list[float]) -> float:
    body = {"prompt": prompt + answer, "max_tokens": 1, "prompt_logprobs": 0}
    reply = json.load(post(url, body | {"cache_salt": secrets.token_hex(8)}))
    fresh = reply["choices"][0]["prompt_logprobs"][len(prompt) :]
    rows = zip(fresh, answer, logprobs, strict=True)
    return max(float(abs(row[str(token)]["logprob"] - given)) for row, token, given in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the engine that answers")
    parser.add_argument("--prefill", metavar="URL")
    parser.add_argument("--vocab-size", type=int, default=512)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="the default suits float32")
    options = parser.parse_args()
    salt, said = secrets.token_hex(8), []
    for round_ in ROUNDS:
        said += send(options, round_, salt)
    errors = [largest_error(options.url, *turn) for turn in said]
    for (prompt, _, _), error in zip(said, errors, strict=True):
        print(f"A prompt of {len(prompt)} tokens: its answer's logprobs are off by {error:.2g}.")
    return int(not all(error <= options.tolerance for error in errors))


if __name__ == "__main__":
    sys.exit(main())
