"""The vision tower of toy:qwen3.5-vision, on the host platform."""

import base64
import io

from hybridkv.client.images import Image, ImageForm
from hybridkv.toys import get_toy
from tests.host.forking import on_host, use_torch_kernels
from tests.host.test_models import FLOAT32_ERROR


@on_host
def test_answers_depend_on_the_image_and_agree_with_transformers():
    import PIL.Image
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from vllm import SamplingParams

    from tests.host import engines

    use_torch_kernels()
    engine = engines.start_toy("qwen3.5-vision", "--max-logprobs", "-1")
    path = get_toy("qwen3.5-vision").path
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(path)
    text = f"{'ba do ' * 50}<|vision_start|><|image_pad|><|vision_end|> ki lu me"
    found = []
    for seed in (1, 2):
        url = Image(ImageForm(width=224, height=192, marker=()), 0, seed).url()
        image = PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        engine.add_request(str(seed), prompt, SamplingParams(max_tokens=1, logprobs=-1))
        (logprobs,) = engines.finish(engine, [str(seed)])[0].outputs[0].logprobs
        found.append(torch.tensor([logprobs[token].logprob for token in sorted(logprobs)]))
        with torch.no_grad():
            logits = model(**processor(text=text, images=image, return_tensors="pt")).logits
        assert (logits[0, -1].log_softmax(-1) - found[-1]).abs().max() < FLOAT32_ERROR
    assert (found[0] - found[1]).abs().max() > 0.1
