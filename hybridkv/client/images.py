"""Seeded images at exact places in a prompt of token ids, and the request that carries them."""

import base64
import io
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

# Squares of one colour keep the file small, and are finer than any model's patches.
_SQUARE = 8
_OUTSIDE_SAMPLING = (
    *("model", "request_id", "cache_salt", "kv_transfer_params", "stream", "return_token_ids"),
)


@dataclass(frozen=True, kw_only=True)
class ImageForm:
    """Says what an engine makes of any image of one size."""

    width: int
    height: int
    marker: tuple[int, ...]
    """A request has these tokens where the image is to go."""
    tokens: tuple[int, ...] = ()
    """The engine puts these in the marker's place."""
    content: range = range(0)
    """These of `tokens` stand for the image. The others open and close it."""

    def unclosed(self) -> "ImageForm | None":
        """Returns the form without the tokens that close it, if a request can leave those out."""
        closing = self.tokens[self.content.stop :]
        if not closing or self.marker[-len(closing) :] != closing:
            return None
        marker, tokens = self.marker[: -len(closing)], self.tokens[: self.content.stop]
        return replace(self, marker=marker, tokens=tokens)


@dataclass(frozen=True)
class Image:
    form: ImageForm
    start: int
    """The prompt has the form's tokens from here on."""
    seed: int
    uuid: str | None = None
    """If set, vLLM's caches know the image by this, and not by its pixels."""

    @property
    def stop(self) -> int:
        return self.start + len(self.form.tokens)

    @property
    def content(self) -> range:
        return range(self.start + self.form.content.start, self.start + self.form.content.stop)

    def is_in(self, tokens: Sequence[int]) -> bool:
        """Says whether `tokens` have it, or end within it."""
        own = tuple(tokens[self.start : self.stop])
        return bool(own) and own == self.form.tokens[: len(own)]

    def url(self) -> str:
        png = _png(self.form.width, self.form.height, random.Random(self.seed))
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def keyed(tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
    """Gives each image's content an id of its own, so that equal prefixes mean equal state."""
    keys = list(tokens)
    for image in images:
        for place in range(image.content.start, min(image.content.stop, len(keys))):
            keys[place] = -1 - image.seed
    return keys


def generate_body(completion: Mapping[str, Any], images: Sequence[Image]) -> dict[str, Any]:
    """Turns the body of a completion into that of vLLM's /inference/v1/generate."""
    sampling = {name: value for name, value in completion.items() if name not in _OUTSIDE_SAMPLING}
    tokens = list(sampling.pop("prompt"))
    for image in reversed(images):
        tokens[image.start : image.stop] = image.form.marker
    del sampling["return_tokens_as_token_ids"]
    sampling["extra_args"] = sampling.pop("vllm_xargs", None)
    return {
        **{name: completion[name] for name in _OUTSIDE_SAMPLING if name in completion},
        "token_ids": tokens,
        "content_parts": [{"type": "image_url", "url": i.url(), "uuid": i.uuid} for i in images],
        "sampling_params": sampling,
    }


def _png(width: int, height: int, rng: random.Random) -> bytes:
    import PIL.Image

    across, down = width // _SQUARE, height // _SQUARE
    squares = PIL.Image.frombytes("RGB", (across, down), rng.randbytes(3 * across * down))
    squares.resize((width, height), PIL.Image.Resampling.NEAREST).save(file := io.BytesIO(), "png")
    return file.getvalue()
