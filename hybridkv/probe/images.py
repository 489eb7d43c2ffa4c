"""Lets a check put images among token ids, which vLLM's completions cannot carry."""

from typing import TYPE_CHECKING, Any

import msgspec

from hybridkv.probe.guard import Refusal
from hybridkv.probe.protocol import refuse_unless_supported

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response


class ImageSupport(msgspec.Struct, frozen=True, kw_only=True):
    marker: str
    """A chat template writes this text where an image goes."""
    per_prompt: int
    is_whole: bool
    """An image must be computed in one step, since its tokens may attend to later ones."""


def image_support(config: Any) -> ImageSupport | None:
    model = config.model_config
    if not model.supports_multimodal_inputs or model.is_encoder_decoder:
        return None
    from vllm.model_executor.model_loader import get_model_architecture

    if not (limit := model.multimodal_config.get_limit_per_prompt("image")):
        return None
    try:
        marker = get_model_architecture(model)[0].get_placeholder_str("image", 1)
    except (ValueError, NotImplementedError):  # It takes other media only.
        return None
    is_whole = bool(config.scheduler_config.disable_chunked_mm_input)
    return ImageSupport(marker=marker or "", per_prompt=limit, is_whole=is_whole)


async def generate(body: bytes, request: "Request") -> "Response":
    """Runs vLLM's handler of /inference/v1/generate, which has a route only under a flag."""
    from starlette.responses import JSONResponse

    try:
        refuse_unless_supported("probe-images")
    except Refusal as refusal:
        return JSONResponse({"error": {"message": f"{refusal}."}}, 400)
    from vllm.entrypoints.scale_out.token_in_token_out import api_router, protocol
    from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

    try:
        asked = protocol.GenerateRequest.model_validate_json(body)
        # There is no response if the client has left.
        return await api_router.generate(asked, request) or JSONResponse(None)
    except Exception as error:
        # Middleware stands outside the handlers that would turn this into a reply.
        reply = create_error_response(error)
        return JSONResponse(reply.model_dump(), reply.error.code)
