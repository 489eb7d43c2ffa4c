"""Find out what engines that someone else started are, and what they let a check do."""

import os
import ssl
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import msgspec

from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.client.engine import http_client
from hybridkv.connector_table import check_connector, connector_name
from hybridkv.errors import EngineError, UsageError
from hybridkv.probe.facts import DescribeEngine, EngineFacts
from hybridkv.probe.protocol import ROUTE, TOKEN_HEADER, read_answers
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.roles import engine_names
from hybridkv.transfer_config import fits_role, is_named, named_connector

_TIMEOUT_SECONDS = 30.0
_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What was found at one URL. `models` is empty where it takes no completions."""

    models: Mapping[str, int | None]
    """Each served name, with its longest context."""
    vllm: str | None
    facts: EngineFacts | None
    """What the engine's probe reports, or None if it has no probe."""


class Attached(Deployment):
    """Engines that run without hybridkv's launcher, as given by `attach`."""

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        info: Mapping[str, EngineInfo],
        served_model_name: str,
        probe_token: str | None,
        http_only: bool,
    ) -> None:
        super().__init__(endpoints, served_model_name, probe_token)
        self.info, self.http_only = dict(info), http_only
        self.without_probe = [name for name in self.names() if not info[name].facts]
        self.behind_front_end = [name for name in self.names() if not info[name].models]

    def require(self, check: str, *, probe: bool = False, requests: bool = False) -> None:
        """Raises `UsageError` unless every engine has what `check` needs."""
        if probe and self.without_probe:
            raise UsageError(
                f"{check} needs the probe, and {', '.join(self.without_probe)} has none.",
                "`hybridkv serve --probe --dry-run` prints what to add to each engine.",
            )
        if requests and self.behind_front_end:
            raise UsageError(
                f"{check} sends requests to each engine, and the URL of "
                f"{', '.join(self.behind_front_end)} is the probe's own port.",
                "Give the engine's API port. Without one, verify-transfer and layout still work.",
            )


def attach(
    prefill: str | Sequence[str],
    decode: str | Sequence[str],
    *,
    router: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    probe_token: str | None = None,
    connector: str | None = None,
    http_only: bool = False,
) -> Attached:
    """Asks each URL what it is, and changes nothing there.

    `model` is the served name, where there are several. `probe_token` defaults to
    HYBRIDKV_PROBE_TOKEN. `connector` is for engines without the probe, which cannot name theirs.
    `http_only` leaves any probe alone, and lets a check pass on what HTTP shows.
    Raises `UsageError` for bad input, and `EngineError` for a URL that cannot be reached.
    """
    token = token_of(probe_token)
    if connector is not None:
        check_connector(connector)
    endpoints = endpoints_of(prefill, decode, router, api_key, ca_file)
    if not endpoints.keys() - {"router"}:
        raise UsageError("There is no engine to attach to.", "Give --prefill URL --decode URL.")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        seen = pool.map(lambda endpoint: _look(endpoint, token, http_only), endpoints.values())
        info = dict(zip(endpoints, seen, strict=True))
    for name, engine_info in info.items():
        if name != "router":
            endpoints[name] = _with_connector(endpoints[name], engine_info.facts, connector)
    _check_distinct(endpoints)
    return Attached(endpoints, info, _served_name(info, model), token, http_only)


def token_of(probe_token: str | None) -> str | None:
    return _secret("The probe's token", probe_token or os.environ.get(TOKEN_VARIABLE))


def endpoints_of(
    prefill: str | Sequence[str],
    decode: str | Sequence[str],
    router: str | None,
    api_key: str | None,
    ca_file: str | os.PathLike[str] | None,
) -> dict[str, Endpoint]:
    """Checks the arguments of `attach`, and contacts nothing."""
    key, authority = _secret("The API key", api_key), _authority(ca_file)
    urls = _by_name("prefill", prefill) | _by_name("decode", decode)
    urls |= {} if router is None else _by_name("router", router)
    if twice := [url for url in urls.values() if list(urls.values()).count(url) > 1]:
        raise UsageError(f"{twice[0]} is given twice.", "Each engine has a URL of its own.")
    return {n: Endpoint(name=n, url=url, api_key=key, ca_file=authority) for n, url in urls.items()}


def _address(url: str, option: str) -> str:
    """Returns the URL without a trailing /v1, and without any password, since reports show it."""
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise UsageError(
            f"{option} must be such as http://127.0.0.1:8000 or http://[::1]:8000, "
            f"not {url.rpartition('@')[2]!r}."
        )
    path = parsed.path.rstrip("/").removesuffix("/v1")
    return f"{parsed.scheme}://{parsed.netloc.decode()}{path}"


def _by_name(role: str, urls: str | Sequence[str]) -> dict[str, str]:
    urls = [urls] if isinstance(urls, str) else urls
    addresses = (_address(url, f"--{role}") for url in urls)
    return dict(zip(engine_names(role, len(urls)), addresses, strict=True))


def _secret(what: str, secret: str | None) -> str | None:
    secret = (secret or "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UsageError(f"{what} must be one line of ASCII text.")
    return secret or None


def _authority(ca_file: str | os.PathLike[str] | None) -> Path | None:
    if ca_file is None:
        return None
    try:
        ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise UsageError(f"--ca-file {ca_file} holds no certificate in PEM form.") from None
    except OSError as error:
        raise UsageError(f"Cannot read --ca-file {ca_file}: {error.strerror}.") from None
    return Path(ca_file).absolute()


def _look(endpoint: Endpoint, token: str | None, http_only: bool) -> EngineInfo:
    where = f"{endpoint.name} at {endpoint.url}"
    try:
        with http_client(endpoint, _TIMEOUT_SECONDS) as http:
            models = _models(http, where)
            if endpoint.name == "router":
                return EngineInfo(models=models, vllm=None, facts=None)
            facts = None if http_only else _facts(http, where, token)
            if not models and not facts:
                raise EngineError(
                    f"{where} answers neither as vLLM nor as the probe.",
                    "Give the URL of the engine's API server, or of the probe's own port.",
                )
            return EngineInfo(
                models=models, vllm=facts.vllm if facts else _version(http), facts=facts
            )
    except httpx.HTTPError as error:
        reason = str(error) or type(error).__name__
        hint = "`hybridkv doctor` with the same URLs looks closer."
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            hint = "Give the certificate of the authority that signed it with --ca-file."
        raise EngineError(f"Cannot reach {where}: {reason}.", hint) from None


def _models(http: httpx.Client, where: str) -> dict[str, int | None]:
    response = http.get("/v1/models")
    if response.status_code == 401:
        if "Authorization" in http.headers:
            raise UsageError(f"{where} refused the API key.")
        raise UsageError(f"{where} wants an API key.", "Set VLLM_API_KEY, or give --api-key.")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        # An entry with a parent is a LoRA adapter.
        cards = [card for card in response.json()["data"] if not card.get("parent")]
        return {str(card["id"]): card.get("max_model_len") for card in cards}
    return {}


def _facts(http: httpx.Client, where: str, token: str | None) -> EngineFacts | None:
    call = msgspec.json.encode(DescribeEngine())
    response = http.post(ROUTE, content=call, headers={TOKEN_HEADER: token or ""})
    if response.status_code in (404, 405):
        return None
    if response.status_code == 403:
        raise UsageError(
            f"{where} refused the probe's token." if token else f"{where} wants the probe's token.",
            f"Set {TOKEN_VARIABLE} to the engine's, or give --token-file.",
        )
    if not response.is_success:
        raise EngineError(
            f"The probe of {where} answered HTTP {response.status_code}: {response.text[:200]}"
        )
    facts: EngineFacts = read_answers(response.content, EngineFacts, where)[0]
    return facts


def _version(http: httpx.Client) -> str | None:
    with suppress(ValueError, LookupError, TypeError):
        return str(http.get("/version").json()["version"])
    return None


def _with_connector(endpoint: Endpoint, facts: EngineFacts | None, named: str | None) -> Endpoint:
    if facts is None:
        return replace(endpoint, transfer=named_connector(named) if named else {})
    if transfer := facts.transfer:
        if not fits_role(transfer, endpoint.role):
            raise UsageError(
                f"{endpoint.url} is given as --{endpoint.role}, but its kv_role is "
                f"{transfer.get('kv_role')}.",
                "Are --prefill and --decode the wrong way round?",
            )
        if named is not None and not is_named(transfer, named):
            raise UsageError(
                f"--connector is {named}, but {endpoint.url} runs {connector_name(transfer)}."
            )
    return replace(endpoint, transfer=transfer)


def _check_distinct(endpoints: Mapping[str, Endpoint]) -> None:
    owners: dict[str, str] = {}
    for endpoint in endpoints.values():
        engine_id = endpoint.transfer.get("engine_id")
        if engine_id and (owner := owners.setdefault(engine_id, endpoint.url)) != endpoint.url:
            raise UsageError(
                f"{owner} and {endpoint.url} have the same engine_id.",
                "Either they are one engine, or their --kv-transfer-config must leave it out.",
            )


def _served_name(info: Mapping[str, EngineInfo], wanted: str | None) -> str:
    served = {
        name: list(engine_info.models)
        or (engine_info.facts.served_model_names if engine_info.facts else [])
        for name, engine_info in info.items()
    }
    # A front end may serve the model under a name that the engines do not know.
    asked = [name for name, engine_info in info.items() if engine_info.models and name != "router"]
    asked = asked or (["router"] if served.get("router") else [])
    if not asked and wanted:
        return wanted
    lists = [served[name] for name in asked] or [names for names in served.values() if names]
    for candidate in [wanted] if wanted else lists[0]:
        if all(candidate in names for names in lists):
            return candidate
    found = "; ".join(
        f"{name} serves {', '.join(names)}" for name, names in served.items() if names
    )
    what = f"Not every engine serves {wanted}" if wanted else "The engines share no model's name"
    raise UsageError(f"{what}: {found}.")
