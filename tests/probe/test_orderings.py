"""The hooks around a stand-in runner, in the orders and with the reuse that a GPU brings.

The cache is on a GPU where torch finds one.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hybridkv.probe.capture.hooks import install_hooks
from hybridkv.probe.capture.messages import Load
from hybridkv.probe.capture.recorder import Recorder
from hybridkv.probe.capture.watch import WATCH_ARGUMENT, Watch
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.state.diff import Differ
from hybridkv.state.values import POISON_BYTE, START_POISON_BYTE, as_bits
from tests.state.pools import Layout, Model, Rank, healthy

TOKENS = Model().tokens


class Runner:
    """Like vLLM's, it keeps one buffer for the tables and one for the output, for every step."""

    def __init__(self, device):
        self.rank = Rank(Model(tokens=TOKENS), Layout(), 0, Model().truth(), device)
        self.tables = [torch.tensor([table], device=device) for table in self.rank.tables]
        self.block_tables = SimpleNamespace(input_block_tables=self.tables)
        self.output = torch.zeros(16, 4, device=device)
        self.kv_connector = SimpleNamespace(
            pre_forward=lambda *args, **kwargs: None, finish_forward=lambda: None
        )
        self.connector = SimpleNamespace(
            get_transfer_results=lambda results: results, handle_preemptions=lambda _: self.store()
        )
        self.store = lambda: None
        # Its pages hold their final state from the start, which the probe must then leave there.
        self.zeroed = [block for table in self.rank.tables for block in table]
        self.execute_model_state = None
        self.drafter = lambda: None
        self.recorder = Recorder(self.rank.parts, 0, prefix_caching=False)
        install_hooks(self, self.recorder, self.connector)

    def execute_model(self, scheduler_output, batch=None):
        self.connector.handle_preemptions(None)
        self.kv_connector.pre_forward(scheduler_output, batch, attn_metadata=None)
        self.output.copy_(torch.arange(16, device=self.output.device)[:, None])
        self.execute_model_state = SimpleNamespace(hidden_states=self.output)

    def sample_tokens(self):
        self.execute_model_state = None
        self.drafter()

    def forward(self, watch, start, scheduled, prompt_tokens=TOKENS, request="request"):
        arguments = SimpleNamespace(
            extra_args={WATCH_ARGUMENT: watch and watch.sign("token")}, max_tokens=1
        )
        new = SimpleNamespace(
            req_id=request,
            sampling_params=arguments,
            prompt_len=prompt_tokens,
            prefill_token_ids=[],
            num_computed_tokens=start,
            block_ids=self.rank.tables,
        )
        batch = SimpleNamespace(
            req_ids=[request],
            num_computed_tokens_np=[start],
            num_scheduled_tokens=[scheduled],
            query_start_loc_np=[0],
            num_tokens=scheduled,
        )
        output = SimpleNamespace(
            scheduled_new_reqs=[new],
            finished_req_ids=(),
            hybridkv_hits={request: 0},
            new_block_ids_to_zero=self.zeroed,
        )
        self.execute_model(output, batch)

    def begin_load(self, watch):
        sizes = {"local_hit": 0, "stop": TOKENS, "prompt_tokens": TOKENS + 1}
        load = Load(is_async=True, blocks=self.rank.tables, shared_blocks=[], **sizes)
        loads = [("request", watch, load)]
        self.execute_model(
            SimpleNamespace(scheduled_new_reqs=[], finished_req_ids=(), hybridkv_loads=loads)
        )

    def poll(self):
        done = SimpleNamespace(finished_recving={"request"}, failed_recving=set())
        self.connector.get_transfer_results(done)

    def captured(self, stage):
        followed = self.recorder.by_tag["tag"]
        assert followed.trace.problem is None
        return followed.captures[stage].snapshot


@pytest.fixture(params=["auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    return Runner("cuda" if torch.cuda.is_available() else "cpu")


def watching(*stages, **fields):
    return Watch(tag="tag", stages=stages, memory_budget=1 << 20, **fields)


class _NoHostReads(TorchFunctionMode):
    WAITS = frozenset({"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__index__"})

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.WAITS, f"{function.__name__} waits for a GPU"
        return function(*args, **kwargs or {})


@contextmanager
def never_synchronizing():
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def never_waiting():
    with never_synchronizing(), _NoHostReads():
        yield


def test_a_step_never_waits_and_later_steps_cannot_change_its_capture(runner):
    with never_waiting():
        runner.forward(watching("prefilled"), 0, TOKENS)
        runner.sample_tokens()
    runner.rank.pool.zero_()
    for table in runner.tables:
        table.zero_()
    state = runner.captured("prefilled")
    assert Differ(healthy(), state).identical
    assert state.shards == healthy().shards


def test_the_guard_against_waiting_can_fail(runner):
    with pytest.raises(AssertionError, match="waits for a GPU"), never_waiting():
        runner.tables[0].tolist()


def test_state_is_taken_after_the_drafter_and_the_output_before_it(runner):
    runner.drafter = lambda: (runner.output.fill_(-1), runner.rank.pool.fill_(7))
    # The prompt's last token, padded with three placeholder drafts.
    with never_waiting():
        runner.forward(watching("resumed", "stepped"), TOKENS - 1, 4)
        runner.sample_tokens()
    state = runner.captured("stepped")
    *cache, output = state.values(range(len(state.shards)))
    assert (state.tokens, state.shards[0].stop) == (TOKENS, TOKENS)
    assert all((values == 7).all() for values in cache)
    assert output.tolist() == [[[0.0] * 4]]


def test_poison_precedes_the_load_and_arrival_precedes_a_late_write(runner):
    loaded = runner.rank.pool.clone()
    runner.begin_load(watching("arrived", "resumed"))
    assert (runner.rank.pool[list(runner.rank.live)].view(torch.uint8) == POISON_BYTE).all()
    runner.rank.pool.copy_(loaded)
    with never_waiting():
        # vLLM polls between steps, and also between another request's forward and its sampling.
        runner.forward(None, 0, 3, request="another")
        runner.poll()
        runner.sample_tokens()
        runner.rank.pool.zero_()
        runner.forward(watching("arrived", "resumed"), TOKENS, 1, TOKENS + 1)
    assert Differ(healthy(), runner.captured("arrived")).identical
    assert not Differ(healthy(), runner.captured("resumed")).identical


def test_a_dummy_batch_between_two_chunks_is_no_step_of_the_request(runner):
    runner.forward(watching("prefilled"), 0, 4)
    runner.sample_tokens()
    runner.forward(None, 0, 1, request="dummy")
    runner.forward(watching("prefilled"), 4, TOKENS - 4)
    runner.sample_tokens()
    assert [step.stop for step in runner.recorder.by_tag["tag"].trace.steps] == [4, TOKENS]
    assert Differ(healthy(), runner.captured("prefilled")).identical


def test_a_watch_released_between_forward_and_sampling_is_dropped(runner):
    runner.forward(watching("prefilled"), 0, TOKENS)
    runner.recorder.release(["tag"])
    runner.sample_tokens()
    assert runner.recorder.by_tag == {}


def test_a_store_that_is_still_due_reads_no_poison(runner):
    pages, stored = runner.rank.parts[0].pages, []
    earlier = pages.clone()
    runner.store = lambda: stored.append(pages.clone())
    runner.begin_load(watching("arrived"))
    assert torch.equal(as_bits(stored[0]), as_bits(earlier))
    assert not torch.equal(as_bits(pages), as_bits(earlier))


@pytest.mark.parametrize(("history", "byte"), [(True, START_POISON_BYTE), (False, 0)])
def test_a_first_step_meets_poison_in_its_recurrent_state_unless_it_is_a_reference(
    runner, history, byte
):
    before = [paged.pages.clone() for paged in runner.rank.parts]
    with never_waiting():
        runner.recorder.prepare_start(watching(history=history), runner.rank.tables)
    for paged, earlier in zip(runner.rank.parts, before, strict=True):
        own = [block for block in runner.rank.tables[paged.placement.group] if block]
        now, earlier = (one[own].contiguous().view(torch.uint8) for one in (paged.pages, earlier))
        assert (now == (byte if paged.part.is_recurrent else earlier)).all()
