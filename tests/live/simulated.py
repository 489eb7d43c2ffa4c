"""The real sampler, recorder and client, around small caches and on a clock that the test owns."""

import itertools
from types import SimpleNamespace

import msgspec
import torch

from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.probe.capture import recorder
from hybridkv.probe.capture.messages import Call, Load, RankInfo, SumWeights
from hybridkv.probe.capture.store import CaptureStore
from hybridkv.probe.capture.weights import weight_sums
from hybridkv.probe.history.fingerprinter import Position
from hybridkv.probe.protocol import ROUTE, answered
from hybridkv.probe.samples import core, sampler
from hybridkv.probe.samples.calls import SampleCall
from hybridkv.probe.samples.digester import Digester
from hybridkv_checks.live import run, watch_traffic
from tests.client import stand_ins
from tests.state.pools import Layout, Model, engine

TOKENS = Model().tokens
DRAFT_TOKENS = 0
_ids = itertools.count()


def request(prompt, params=None, name=None, **fields):
    defaults = {"cache_salt": None, "resumable": False, "skip_reading_external_kv": False}
    defaults |= {"lora_request": None, "prompt_embeds": None}
    return SimpleNamespace(
        request_id=name if name and "_" in name else f"{name or next(_ids)}-{next(_ids):08x}",
        _all_token_ids=[prompt] * (TOKENS + 1),
        kv_transfer_params=params,
        sampling_params=None,
        status=SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        **defaults | fields,
    )


class Engine:
    def __init__(self, name="decode", layout=None, model=None):
        self.name, self.sent = name, []
        self.ranks = engine(model or Model(), layout or Layout())
        self.model = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
        self.model.weight.fill_(1)
        self.scheduler = SimpleNamespace(hybridkv_sampler=None)
        self.vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(data_parallel_index=0, tensor_parallel_size=1)
        )
        self.recorders = [
            recorder.Recorder(rank.parts, rank.rank, prefix_caching=False) for rank in self.ranks
        ]
        self.stores = [CaptureStore(one, 0, rank) for rank, one in enumerate(self.recorders)]
        self._digesters = [Digester(one, rank) for rank, one in enumerate(self.recorders)]

    @property
    def sampler(self):
        return self.scheduler.hybridkv_sampler

    def collective_rpc(self, method, args):
        answers = []
        for digester in self._digesters:
            call = msgspec.json.decode(args[0], type=SampleCall)
            answers.append(answered(lambda d=digester, c=call: d.answer(c, args[1])))
            digester._thread.submit(int).result()
        return answers

    def post(self, path, body, headers):
        if path == ROUTE and msgspec.json.decode(body, type=Call) == SumWeights():
            answers = [answered(lambda: weight_sums(self.model)) for _ in self.ranks]
        elif path == ROUTE:
            answers = [answered(lambda rank=rank: _describe(rank)) for rank in self.ranks]
        else:
            answers = [answered(lambda: core.answer(self, body))]
        self.sent += answers
        return msgspec.msgpack.encode(answers)

    def close(self):
        pass

    def flip(self, *address):
        """One bit of the value at (part, head, position, lane)."""
        for rank in self.ranks:
            for index in [index for index, at in rank.live.items() if at == address]:
                rank.pool.view(torch.int32)[index] ^= 1

    def prefill(self, prompt, *, reply=True, name=None, **fields):
        """Returns the ticket for D, which `reply` may give."""
        asked = request(prompt, {"do_remote_decode": True}, name, **fields)
        usual = {"remote_request_id": asked.request_id, "remote_engine_id": self.name}
        ticket = usual if reply is True else reply or None
        self.sampler.consider(asked)
        self._step(asked, 0, TOKENS)
        self.sampler.finished(asked, ticket)
        return ticket

    def wait(self, prompt, ticket, *, loading=True, **fields):
        """A request that has come, and that no step has begun."""
        asked = request(prompt, ticket, **fields)
        self.sampler.consider(asked)
        if loading:
            self.sampler.load_began(asked.request_id)
        return asked

    def abort(self, asked):
        asked.status.name = "FINISHED_ABORTED"
        self.sampler.finished(asked, None)

    def decode(self, prompt, ticket, *, hit=0, stop=TOKENS, failed=False, **fields):
        self.load(self.wait(prompt, ticket, loading=False, **fields), hit, stop, failed)

    def load(self, asked, hit=0, stop=TOKENS, failed=False):
        """It loads the tokens from `hit` to `stop`, and then runs."""
        self._load(asked, hit, stop, failed)
        if failed:
            asked.status.name = "FINISHED_ERROR"
        else:
            self._step(asked, stop, TOKENS + 1)
        self.end(asked)

    def _load(self, asked, hit, stop, failed):
        if hit < stop and (watch := self.sampler.watch_for(asked.request_id)):
            for rank, one in zip(self.ranks, self.recorders, strict=True):
                sizes = {"local_hit": hit, "stop": stop, "prompt_tokens": TOKENS + 1}
                load = Load(is_async=True, blocks=rank.tables, shared_blocks=[], **sizes)
                one.before_load(asked.request_id, watch, load)
                one.after_load(asked.request_id, failed=failed)

    def begin(self, prompt, ticket, **fields):
        """A request that has loaded its state and taken its first step, and that runs on."""
        asked = self.wait(prompt, ticket, loading=False, **fields)
        self._load(asked, 0, TOKENS, False)
        self._step(asked, TOKENS, TOKENS + 1)
        return asked

    def end(self, asked):
        self.sampler.finished(asked, None)
        for one in self.recorders:
            one.finished([asked.request_id])

    def step(self, asked, start=None, stop=None):
        """A further step, by default of one token. It writes what the cache already holds."""
        start = asked.computed if start is None else start
        asked.computed = stop = stop or start + 1
        for rank, one in zip(self.ranks, self.recorders, strict=True):
            tables = [torch.tensor(table) for table in rank.tables]
            row = recorder.BatchRow(asked.request_id, start, stop - start, 0, stop - start, tables)
            places = {"start": torch.tensor([start]), "length": torch.tensor([stop])}
            at = Position(**places, most_start=start, scheduled=stop - start, tables=tables)
            life = recorder.LifeRow(asked.request_id, at, 0, 0, False)
            if asked.request_id in one.by_request:
                one.before_forward(row)
            if is_living := asked.request_id in one.living:
                one.life_before_forward(life)
                one.life_after_forward(life)
            if asked.request_id in one.by_request:
                one.after_step(row)
            if is_living:
                one.life_after_step(life, at.length, torch.tensor(asked._all_token_ids))

    def schedule(self, asked, prompt_tokens):
        """The request starts, or resumes after its preemption."""
        for request_id, watch in self.sampler.scheduled([asked.request_id]).items():
            for one in self.recorders:
                one.follow(request_id, watch, prompt_tokens)
                one.begin_stint(request_id, watch.tag, asked._all_token_ids, 10_000)

    def _step(self, asked, start, stop):
        self.schedule(asked, stop)
        self.step(asked, start, stop)


def _describe(rank):
    counts = ["replica", "bytes_per_token", "recurrent_bytes"]
    return RankInfo(
        parts=[paged.part for paged in rank.parts],
        engine=stand_ins.facts("kv_both", device="cpu", draft_tokens=DRAFT_TOKENS),
        arithmetic={"expert parallelism": "False"},
        **{name: {} for name in ("kinds", "opaque", "unchecked")},
        **dict.fromkeys(counts, 0),
    )


class World:
    def __init__(self, monkeypatch):
        self.now, self._traffic, self.engines = 0.0, iter(()), {}
        for module in (run, sampler):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(run, "EngineClient", lambda _, name, __: self.engines[name])
        monkeypatch.setattr(run, "environment_of", lambda _: {})

    def add(self, name, *args, **kwargs):
        self.engines[name] = Engine(name, *args, **kwargs)
        return self.engines[name]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        next(self._traffic, lambda: None)()

    def deployment(self, *traffic):
        """Each of `traffic` is called between two rounds."""
        self._traffic = iter(traffic)
        endpoints = {name: Endpoint(name=name, url="") for name in self.engines}
        return Deployment(endpoints, "model", "token")

    def watch(self, *traffic, **options):
        options = {"share": 1, "duration": len(traffic) / 2} | options
        return watch_traffic(self.deployment(*traffic), **options)
