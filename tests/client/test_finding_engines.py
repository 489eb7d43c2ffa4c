"""What `attach` makes of the URLs that it is given, and what the commands refuse."""

import socket

import pytest

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import attach
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv_checks.report.records import attached_environment
from hybridkv_cli.main import main
from tests.client.stand_ins import TOKEN, facts, stand_in

P, D = facts("kv_producer"), facts("kv_consumer", tp=2)


@pytest.fixture
def urls():
    with stand_in(P) as prefill, stand_in(D) as decode:
        yield prefill, decode


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_engines_describe_themselves_and_no_secret_is_kept(urls):
    as_pasted = f" {urls[0].replace('//', '//me:hunter2@')}/v1/ "
    engines = attach(as_pasted, urls[1], probe_token=f"{TOKEN}\r\n", api_key="sk-canary")
    environment = attached_environment(engines)
    assert environment["urls"] == {"prefill": urls[0], "decode": urls[1]}
    assert (environment["connector"], environment["device"]) == ("nixl", "cuda")
    assert (environment["model"], environment["decode"]["tp"]) == ("org/m", 2)
    shown = repr([environment, engines.endpoints])
    assert not [secret for secret in ("hunter2", "sk-canary", TOKEN) if secret in shown]


def test_an_engine_with_no_probe_is_taken_for_what_http_shows(urls):
    with stand_in() as plain:
        engines = attach(urls[0], [urls[1], plain], probe_token=TOKEN)
    assert engines.without_probe == ["decode-2"]
    environment = attached_environment(engines)
    assert (environment["vllm"], environment["vllm_tested"]) == ("0.34.1 and 0.35.0", False)


@pytest.mark.parametrize(("token", "cause"), [(None, "wants the"), ("other", "refused the")])
def test_a_probe_that_refuses_is_not_taken_for_an_absent_one(urls, token, cause):
    with pytest.raises(UsageError, match=f"{cause} probe's token"):
        attach(*urls, probe_token=token)
    assert attach(*urls, probe_token=token, http_only=True).without_probe == ["prefill", "decode"]


def test_mixed_up_engines_are_named(urls):
    with pytest.raises(UsageError, match="given as --prefill, but its kv_role is kv_consumer"):
        attach(urls[1], urls[0], probe_token=TOKEN)
    with pytest.raises(UsageError, match="given twice"):
        attach(urls[0], urls[0] + "/v1", probe_token=TOKEN)
    with pytest.raises(UsageError, match=r"--connector is bundled, but .* runs nixl"):
        attach(*urls, probe_token=TOKEN, connector="bundled")
    with stand_in(D) as alias, pytest.raises(UsageError, match="the same engine_id"):
        attach(urls[0], [urls[1], alias], probe_token=TOKEN)


def test_the_served_name_is_one_that_all_have():
    with stand_in(models=("a", "b", "c")) as prefill, stand_in(models=("c", "b")) as decode:
        assert attach(prefill, decode).served_model_name == "b"
        assert attach(prefill, decode, model="c").served_model_name == "c"
        with pytest.raises(UsageError, match="Not every engine serves a: prefill serves a, b, c"):
            attach(prefill, decode, model="a")


def test_behind_a_front_end_the_name_is_the_front_ends():
    with stand_in(P, ()) as p, stand_in(D, ()) as d, stand_in(models=("public",)) as front:
        engines = attach(p, d, router=front, probe_token=TOKEN)
    assert (engines.served_model_name, engines.behind_front_end) == ("public", engines.names())


def test_a_key_and_an_authority_are_asked_for_and_used(certificate):
    with stand_in(key="sk-right", certificate=certificate) as url:
        with pytest.raises(EngineError, match="CERTIFICATE_VERIFY_FAILED") as refusal:
            attach((), url, api_key="sk-right")
        assert "--ca-file" in refusal.value.hint
        for key, cause in ((None, "wants an API key"), ("sk-wrong", "refused the API key")):
            with pytest.raises(UsageError, match=cause):
                attach((), url, api_key=key, ca_file=certificate[0])
        assert attach((), url, api_key="sk-right", ca_file=certificate[0]).names() == ["decode"]
    with pytest.raises(UsageError, match="holds no certificate"):
        attach((), url, ca_file=certificate[1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"models": ()}, "neither as vLLM nor"), ({"junk": True}, "not answer as the probe does")],
)
def test_another_kind_of_server_is_named_as_such(settings, cause):
    with stand_in(**settings) as url, pytest.raises(EngineError, match=cause):
        attach((), url)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("verify-transfer --router P", "--router is for running engines"),
        ("verify-transfer --prefill P --decode D --plant stale-peer", "these run already"),
        ("verify-transfer --prefill P --decode D -- --seed 1", "What follows --"),
        ("verify-transfer --prefill ftp://me:hunter2@x --decode D", "--prefill must be such as"),
        ("verify-transfer --prefill P --decode D --token-file absent", "absent"),
        ("verify-transfer --prefill P --decode D --ca-file absent", "Cannot read --ca-file"),
        ("verify-transfer --watch", "--watch is for running engines"),
        ("verify-transfer --prefill P --decode D --watch --lengths 5", "takes no --lengths"),
        ("verify-transfer --prefill P --decode D --watch --sample 10", "up to 1, not 10"),
        ("scan-tables --prefill P --decode D --poison", "--poison is for engines that hybridkv"),
        ("sweep --prefill P --decode D --hybrid-ssm", "--hybrid-ssm is for engines that"),
        ("sweep --decode D", "both --prefill and --decode"),
        ("sweep --prefill P --decode D --http-only --resume --out .", "--resume needs the probe"),
        ("layout --decode PLAIN", "layout needs the probe, and decode has none"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(words, cause, urls, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with stand_in() as plain:
        known = {"P": urls[0], "D": urls[1], "PLAIN": plain}
        assert main([known.get(word, word) for word in words.split()]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "hunter2" not in said
    assert not list(tmp_path.iterdir())


def test_an_engine_out_of_reach_exits_3_and_leaves_no_earlier_pass(closed_port, tmp_path, capsys):
    (tmp_path / "report.json").write_text("{}")
    assert main(["layout", "--decode", closed_port, "--out", str(tmp_path)]) == 3
    assert f"Cannot reach decode at http://{closed_port}" in capsys.readouterr().err
    assert not (tmp_path / "report.json").exists()
