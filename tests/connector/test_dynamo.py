"""The connector against Dynamo's own table of connectors.

DYNAMO_PACKAGE names a folder made by `pip install --no-deps --target FOLDER ai-dynamo`.
"""

import os
import sys
from types import SimpleNamespace as Bag

import pytest

from hybridkv.connector import dynamo
from hybridkv.connector.control.prompts import asks_for, sample_the_next_token
from hybridkv.connector.control.ticket import Ticket, from_params, to_params
from tests.host.forking import on_host

OURS = {
    "kv_connector": "HybridKVConnector",
    "kv_connector_module_path": "hybridkv.connector",
    "kv_role": "kv_producer",
}
OFFLOADER = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
MULTI = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"connectors": [OURS, OFFLOADER]},
}


@pytest.mark.parametrize("given", [OURS, MULTI])
@on_host
def test_dynamo_hands_ps_ticket_to_d_once_vllm_has_looked_the_connector_up(given):
    sys.path += filter(None, [os.environ.get("DYNAMO_PACKAGE")])
    protocols = pytest.importorskip(
        "dynamo.vllm.kv_connector_protocols", reason="DYNAMO_PACKAGE names no ai-dynamo"
    )
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    config = Bag(kv_transfer_config=KVTransferConfig(**given))
    with pytest.raises(ValueError, match="HybridKVConnector"):
        protocols.make_kv_connector_protocol(config)
    # vLLM asks this as it builds an engine's config.
    KVConnectorFactory.kv_cache_access(config.kv_transfer_config)
    protocol = protocols.make_kv_connector_protocol(config)

    on_p = Bag(kv_transfer_params=protocol.prefill_request_kv_transfer_params())
    assert asks_for(on_p, "do_remote_decode") and not asks_for(on_p, "do_remote_prefill")
    ticket = Ticket("engine", "127.0.0.1", 1, "lease", "identity", 40, [[1, 2, 3]])
    on_d = protocol.decode_request_kv_transfer_params(Bag(kv_transfer_params=to_params(ticket)))
    assert from_params(on_d) == ticket


def test_a_dynamo_without_that_table_is_named_in_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(dynamo.logger, "warning", lambda *words: warnings.append(words))
    dynamo.register("HybridKVConnector")
    assert not warnings and "dynamo" not in sys.modules
    monkeypatch.setitem(sys.modules, "dynamo.vllm", Bag())
    monkeypatch.setitem(sys.modules, "dynamo.vllm.kv_connector_protocols", Bag())
    dynamo.register("HybridKVConnector")
    assert len(warnings) == 1


@pytest.mark.parametrize(("stops", "allowed"), [({2}, [9]), ({2, 9}, None)])
def test_dynamos_min_tokens_frees_the_drafters_token_only_if_it_bans_it(stops, allowed):
    params = Bag(min_tokens=1, all_stop_token_ids=stops, bad_words=None, allowed_token_ids=None)
    request = Bag(
        sampling_params=params,
        _all_token_ids=[7, 8, 9],
        use_structured_output=False,
        prompt_embeds=None,
    )
    sample_the_next_token(request, 2, vocab_size=100)
    assert params.allowed_token_ids == allowed
