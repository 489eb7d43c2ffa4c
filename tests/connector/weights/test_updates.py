"""Each way in which vLLM changes weights, from a stand-in worker to a request's label."""

from types import SimpleNamespace as Bag
from unittest.mock import Mock

import pytest
import torch

from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.weights.labeller import Labeller, asking_afterwards
from hybridkv.connector.weights.labels import UNKNOWN, check_weights

pytestmark = pytest.mark.slow


def weights(a=1.0, b=2.0):
    return [("a", torch.full((4,), a)), ("b", torch.full((4,), b))]


class Model(torch.nn.Module):
    def __init__(self, rank, tp):
        super().__init__()
        self.rank, self.tp = rank, tp
        self.a, self.b = (torch.nn.Parameter(torch.zeros(4 // tp), False) for _ in "ab")

    def load_weights(self, weights):
        for name, tensor in weights:
            getattr(self, name).copy_(tensor.chunk(self.tp)[self.rank])


class Worker:
    def __init__(self, config, rank, tp, checkpoints):
        self.vllm_config, self.rank, self.tp, self.checkpoints = config, rank, tp, checkpoints
        self.model_runner = Bag(lora_manager=Bag(_load_adapter=lambda lora_request: None))
        self.models, self.updating = [], False

    def load_model(self):
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader

        for tensors in self.checkpoints:
            self.models.append(BaseModelLoader.create_model(self.vllm_config, self.rank, self.tp))
            if self.vllm_config.load_config.load_format == "auto":
                self.models[-1].load_weights(tensors)
            else:
                Model.load_weights(self.models[-1], tensors)

    def get_model(self):
        return self.models[0]

    def get_draft_model(self):
        return self.models[1] if self.models[1:] else None

    def reload_weights(self, weights_iterator, weights_path=None, is_checkpoint_format=True):
        if is_checkpoint_format:
            self.get_model().load_weights(weights_iterator)
        else:
            Model.load_weights(self.get_model(), weights_iterator)

    def reset_weights(self):
        Model.load_weights(self.get_model(), weights(0.0, 0.0))

    def start_weight_update(self):
        self.updating, self.target = True, self.get_model()

    def start_draft_weight_update(self):
        self.updating, self.target = True, self.get_draft_model()

    def update_weights(self, tensors):
        self.target.load_weights(tensors)

    def finish_weight_update(self):
        self.updating = False

    def has_incomplete_weight_update(self):
        return self.updating

    def extension(self, tensors):
        self.get_model().load_weights(tensors)

    def add_lora(self, lora):
        self.model_runner.lora_manager._load_adapter(lora)


class Request:
    def __init__(self, lora=None, computed=0):
        self.lora_request, self.num_computed_tokens = lora, computed
        self.block_hashes = [bytes(32)]


class Engine:
    def __init__(self, *checkpoints, tp=1, dp=1, form="auto", backend="nccl", **more):
        from hybridkv.connector.weights.watcher import WeightWatcher

        settings = more.get("settings", {"eps": 1})
        config = Bag(
            model_config=Bag(hf_config=Bag(to_dict=lambda: settings), is_moe=True),
            load_config=Bag(load_format=form),
            parallel_config=Bag(enable_expert_parallel=False, data_parallel_size=dp),
            weight_transfer_config=Bag(backend=backend),
            compilation_config=Bag(
                static_forward_context={"": Bag(is_draft_layer=more.get("draft_cache", True))}
            ),
        )
        self.workers = [Worker(config, rank, tp, checkpoints or [weights()]) for rank in range(tp)]
        self.watchers = [WeightWatcher(worker) for worker in self.workers]
        for worker, watcher in zip(self.workers, self.watchers, strict=True):
            watcher.watch_load()
            worker.load_model()
            if "weights_id" in more:
                watcher.name(more["weights_id"])
        self.evictions = []
        manager = Bag(block_pool=Bag(blocks=[0, 1], evict_blocks=self.evictions.append))
        self.scheduler = Bag(
            kv_cache_manager=manager, reset_connector_cache=Mock(return_value=True)
        )
        self.model_executor = Bag(collective_rpc=self._on_workers)
        self.labeller = Labeller(manager)
        self.step()

    def _on_workers(self, method, *args):
        return [getattr(worker, method)(*args) for worker in self.workers]

    def call(self, *args):
        asking_afterwards(Engine._on_workers, [self.labeller])(self, *args)
        return self

    def step(self):
        is_asked = self.labeller.is_in_doubt
        self.labeller.learn(it for one in self.watchers for it in one.news(is_asked=is_asked))
        return self

    def label(self, lora=None):
        return self.labeller.label_of(Request(lora))


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    monkeypatch.setattr(BaseModelLoader, "create_model", lambda _, *shard: Model(*shard))


def refusal(prefill, decode, on_p=None, on_d=None):
    try:
        check_weights(prefill.label(on_p), decode.label(on_d))
    except LoadFailure as failure:
        assert failure.cause is Cause.OTHER_WEIGHTS
        return failure.message
    return ""


def test_weights_and_config_count_and_tp_and_path_do_not():
    elsewhere = {"eps": 1, "_name_or_path": "elsewhere"}
    assert not refusal(Engine(tp=2), Engine(settings=elsewhere))
    assert "of the weights" in refusal(Engine(tp=2), Engine(weights(b=3.0)))
    assert "of the model config" in refusal(Engine(), Engine(settings={"eps": 2}))


def test_ranks_that_loaded_different_files_match_neither():
    torn = Engine(tp=2)
    torn.workers[1].reload_weights(weights(3.0))
    assert refusal(torn.step(), Engine()) and refusal(torn, Engine(weights(3.0)))


def test_a_drafter_counts_if_it_has_a_cache():
    both, other = (weights(), weights()), (weights(), weights(3.0))
    assert refusal(Engine(*both), Engine(*other))
    assert not refusal(Engine(*both, draft_cache=False), Engine(*other, draft_cache=False))
    updated = Engine(*both).call("start_draft_weight_update").call("update_weights", other[1])
    assert not refusal(updated.call("finish_weight_update"), Engine(*other, tp=2))


@pytest.mark.parametrize("form", ["dummy", "sharded_state"])
def test_weights_that_came_from_no_checkpoint_match_at_equal_tp(form):
    assert not refusal(Engine(form=form, tp=2), Engine(form=form, tp=2))
    assert refusal(Engine(form=form, tp=2), Engine(weights(3.0), form=form, tp=2))
    assert refusal(Engine(form=form, tp=2), Engine(form=form))
    assert "unidentified" in refusal(Engine(form=form, dp=2), Engine(form=form, dp=2))


def test_weights_id_vouches_until_the_first_update():
    named = Engine(form="sharded_state", tp=2, weights_id="v1")
    assert not refusal(named, Engine(weights_id="v1"))
    assert refusal(named, Engine(weights_id="v2"))
    assert refusal(named.call("reload_weights", weights(3.0)), Engine(weights_id="v1"))


def test_a_whole_update_gives_the_label_of_a_fresh_start():
    fresh, engine = Engine(weights(3.0)), Engine(tp=2)
    assert not refusal(Engine(tp=2).call("reload_weights", weights(3.0)), fresh)
    engine.call("start_weight_update")
    for pair in weights(3.0):
        assert engine.call("update_weights", [pair]).step().label() == UNKNOWN
    assert not refusal(engine.call("finish_weight_update"), fresh)


def session(engine, tensors):
    engine.call("start_weight_update").call("update_weights", tensors).call("finish_weight_update")


@pytest.mark.parametrize(
    "update",
    [
        lambda it: session(it, weights(3.0)[:1]),
        lambda it: it.call("reload_weights", weights(3.0)[:1]),
        lambda it: it.call("reload_weights", weights(3.0)[:1], None, False),
        lambda it: it.call("extension", weights(3.0)[:1]).step(),
    ],
)
def test_a_partial_update_depends_on_what_it_left(update):
    one, same, other = (Engine(weights(b=b)) for b in (2.0, 2.0, 5.0))
    for engine in (one, same, other):
        update(engine)
    assert refusal(one, Engine()) and refusal(one, other) and not refusal(one, same)


def test_a_backend_that_writes_past_the_loader_is_not_taken_at_its_word():
    engine = Engine(backend="sparse_nccl").call("start_weight_update")
    engine.call("update_weights", weights()).workers[0].get_model().a[0] = 9
    assert refusal(engine.call("finish_weight_update"), Engine())


def test_zeroed_weights_and_failed_calls_lose_the_label():
    assert refusal(Engine().call("reset_weights").step(), Engine())
    engine = Engine()
    with pytest.raises(AttributeError):
        engine.call("no_such_method")
    assert engine.label() == UNKNOWN and not refusal(engine.step(), Engine())
    with pytest.raises(AttributeError):
        engine.call("reload_weights", [*weights(3.0)[:1], ("nothing", torch.ones(4))])
    assert refusal(engine.step(), Engine())


def test_an_update_retires_the_prefix_cache_and_the_requests_that_it_interrupts():
    engine, running, waiting = Engine(), Request(computed=16), Request()
    for request in (running, waiting):
        engine.labeller.add(request)
    stale = engine.watchers[0].report()
    assert not engine.call("reload_weights", weights()).evictions
    assert engine.call("reload_weights", weights(3.0)).evictions == [{0, 1}]
    engine.labeller.learn([stale])
    assert engine.labeller.label_of(waiting) == Engine(weights(3.0)).label()
    assert engine.labeller.label_of(running) == UNKNOWN
    assert running.block_hashes != waiting.block_hashes == [bytes(32)]


def lora_in(folder, content, number=1):
    from vllm.lora.request import LoRARequest

    folder.mkdir(exist_ok=True)
    (folder / "next").write_text(content)
    (folder / "next").replace(folder / "adapter_model.safetensors")
    return LoRARequest("name", number, str(folder))


def test_an_adapter_that_changes_under_its_name(tmp_path):
    prefill, decode = Engine(tp=2), Engine()
    on_p, on_d = lora_in(tmp_path / "p", "old"), lora_in(tmp_path / "d", "old", number=7)
    assert "P's" in refusal(prefill, decode, on_p, on_d)
    assert not refusal(prefill.call("add_lora", on_p), decode.call("add_lora", on_d), on_p, on_d)

    lora_in(tmp_path / "d", "new")
    assert "D's" in refusal(prefill, decode, on_p, on_d) and not decode.evictions
    assert "LoRA adapter is" in refusal(prefill, decode.call("add_lora", on_d), on_p, on_d)
    assert decode.evictions and not refusal(prefill, decode)

    # After an eviction, vLLM reads the files again inside a step.
    prefill._on_workers("add_lora", lora_in(tmp_path / "p", "new"))
    assert not refusal(prefill.step(), decode, on_p, on_d) and prefill.evictions


def test_an_adapter_that_moves_to_another_folder_under_its_number(tmp_path):
    engine, old = Engine(), lora_in(tmp_path / "a", "old")
    running, waiting = Request(old, computed=5), Request(old)
    for request in (running, waiting):
        engine.labeller.add(request)
    assert not engine.call("add_lora", old).scheduler.reset_connector_cache.called
    engine.call("add_lora", lora_in(tmp_path / "b", "new"))
    assert engine.evictions and engine.scheduler.reset_connector_cache.called
    assert engine.labeller.label_of(running) == UNKNOWN != engine.labeller.label_of(waiting)
    assert bytes(32) not in (*running.block_hashes, *waiting.block_hashes)


def test_the_plugin_watches_only_engines_with_the_connector():
    from vllm.config import KVTransferConfig

    from hybridkv.connector.weights.plugin import uses_connector

    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    ours = other | {
        "kv_connector": "FaultyConnector",
        "kv_connector_module_path": "tests.connector.faulty",
    }
    both = other | {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [other, ours]},
    }
    found = [uses_connector(KVTransferConfig(**it)) for it in (other, ours, both)]
    assert found == [False, True, True] and not uses_connector(None)
