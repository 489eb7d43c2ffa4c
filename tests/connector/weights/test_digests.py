"""What tells weights, adapters and media apart, with no engine."""

from types import SimpleNamespace as Bag

import pytest
import torch

from hybridkv.connector.control.media import content_of, numbers_media
from hybridkv.connector.weights import checkpoint
from hybridkv.connector.weights.adapters import Adapter, digest_files, stamp_of


def tensors():
    values = torch.Generator().manual_seed(0)
    return {
        "large": torch.randn(3000, 1000, generator=values).bfloat16(),
        "packed": torch.randint(2**30, (8, 4), generator=values, dtype=torch.int32),
        "fp8": torch.randn(4, 4, generator=values).to(torch.float8_e4m3fn),
        "scale": torch.tensor(0.5),
        "empty": torch.empty(0),
    }


def digest(pairs, is_unused=None):
    seen = checkpoint.Checkpoint()
    for _ in seen.digesting(pairs, is_unused):
        pass
    return seen.digest()


def test_order_repeats_unused_tensors_and_threads_do_not_count(monkeypatch):
    pairs = list(tensors().items())
    expected = digest(pairs)
    assert digest(pairs[::-1] + pairs[:1]) == expected
    assert digest([*pairs, ("unused", torch.ones(1))], "unused".__eq__) == expected
    monkeypatch.setattr(checkpoint, "_MOST_THREADS", 1)
    assert digest(pairs) == expected


@pytest.mark.parametrize("name", ["large", "packed", "fp8", "scale"])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_one_bit_of_any_tensor_shows(name, share):
    changed = tensors()
    raw = changed[name].reshape(-1).view(torch.uint8)
    raw[int(share * (len(raw) - 1))] ^= 1
    assert digest(changed.items()) != digest(tensors().items())


def test_names_shapes_and_types_count():
    one, other = torch.zeros(2, 3), torch.ones(2, 3)
    variants = [
        {"a": one, "b": other},
        {"a": other, "b": one},
        {"a": one.view(3, 2), "b": other},
        {"a": one.int(), "b": other},
    ]
    assert len({digest(it.items()) for it in variants}) == len(variants)


def test_a_loader_may_reuse_its_buffer():
    buffer = torch.empty(4 << 20)
    streamed = ((str(value), buffer.fill_(value)) for value in range(3))
    assert digest(streamed) == digest((str(it), torch.full_like(buffer, it)) for it in range(3))


def adapter_in(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "next").write_text(content)
    (folder / "next").replace(folder / "adapter_model.safetensors")
    stamp = stamp_of(str(folder))
    return Adapter(("name", str(folder)), str(folder), stamp, digest_files(str(folder), stamp))


def test_an_adapter_is_known_by_its_bytes_until_its_files_change(tmp_path):
    first = adapter_in(tmp_path / "a", "first")
    assert first.current_digest() == adapter_in(tmp_path / "b", "first").digest != ""
    assert adapter_in(tmp_path / "a", "other").digest not in ("", first.digest)
    assert first.current_digest() == ""
    assert digest_files(first.folder, first.stamp) == ""


def media(identifier, pixel=None):
    data = None if pixel is None else {"pixels": Bag(data=[torch.full((2, 2), pixel)])}
    return Bag(identifier=identifier, modality="image", data=data, is_metadata_only=False)


@pytest.mark.parametrize(
    ("name", "is_numbered"), [("u:renderer0-mm-{}-image-0", False), ("hashed-{}", True)]
)
def test_numbered_media_are_known_by_their_content(name, is_numbered):
    first = content_of(media(name.format(1), 0.0), is_numbered)
    assert content_of(media(name.format(2), 0.0), is_numbered) == first
    assert content_of(media(name.format(1), 1.0), is_numbered) != first


def test_a_number_alone_matches_nothing_and_a_hash_is_kept():
    bare = media("renderer0-mm-1-image-0")
    assert content_of(bare, True) != content_of(bare, True)
    assert content_of(media("hash", 0.0), False) == "hash"


@pytest.mark.parametrize(("gib", "hits", "expected"), [(0, 0, True), (4, 0, False), (0, 1, False)])
def test_media_are_numbered_with_both_caches_off(gib, hits, expected):
    config = Bag(
        model_config=Bag(multimodal_config=Bag(mm_processor_cache_gb=gib)),
        cache_config=Bag(enable_prefix_caching=bool(hits)),
    )
    assert numbers_media(config) is expected
