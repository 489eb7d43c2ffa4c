"""The third witness: the cache that `transformers` computes for the same tokens."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from hybridkv.state import open_capture
from hybridkv_checks import Prompt, Workload, verify_transfer

TOKENS = [(37 * position * position + 11) % 200 + 20 for position in range(150)]
FLOAT_ERROR = 1e-4


def check_against_transformers(
    pair, folder, sides=("prefill", "decode"), error=FLOAT_ERROR, model=None
):
    """Returns the (part, rank) pairs that were checked on each side.

    `model` is a folder for `transformers`, where it cannot read the pair's own.
    """
    verify_transfer(pair, Workload(prompts=[Prompt("witness", TOKENS)]), save_to=folder)
    checked = {}
    for side in sides:
        snapshot = open_capture(folder / f"0001-{side}.safetensors").snapshot
        reference = Reference(Path(model or pair.plan.model_path), snapshot.tokens)
        held = zip(snapshot.shards, snapshot.values(range(len(snapshot.shards))), strict=True)
        held = {shard.part: (shard, values.float()) for shard, values in held}
        for part, (shard, values) in held.items():
            if part.name.endswith(".scale"):
                continue
            stop = shard.stop - part.lookahead
            expected = reference.by_address(part, held)[part.head_range, shard.start : stop]
            values = _unquantized(part, values, held)[:, : stop - shard.start]
            assert values.shape == expected.shape
            distance = (values - expected).abs().max() / expected.abs().max()
            assert distance < error, f"{side}: {part}"
        checked[side] = {("draft." * part.lookahead + part.name, part.rank) for part in held}
    return checked


def _unquantized(part, values, held):
    for other, (_, scale) in held.items():
        if (other.layer, other.name, other.rank) == (part.layer, f"{part.name}.scale", part.rank):
            return values * scale
    return values * torch.tensor(part.scales)[:, None, None] if part.scales else values


class Reference:
    def __init__(self, path, tokens):
        from transformers import AutoModelForCausalLM

        self.path, self.tokens = path, tokens
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self.output = self.run()

    def run(self):
        from transformers import DynamicCache

        # Left to itself, a windowed layer drops early tokens that P still holds.
        reaches = ("sliding_window", "attention_chunk_size")
        is_windowed = any(getattr(self.model.config, name, None) for name in reaches)
        cache = {"past_key_values": DynamicCache()} if is_windowed else {}
        prompt = torch.tensor([TOKENS[: self.tokens]])
        with torch.no_grad():
            return self.model.base_model(prompt, use_cache=True, **cache)

    def by_address(self, part, parts):
        if part.lookahead:
            return self.attention(self.draft_layer(), part)
        cache = getattr(self.output, "past_key_values", None) or self.output.cache_params
        alike = list(dict.fromkeys(other.layer for other in parts if other.name == part.name))
        if part.is_recurrent:
            layers = [x for x in cache.layers if getattr(x, "conv_states", {}).get(0) is not None]
            return self.recurrent(layers[alike.index(part.layer)], part)
        layers = [x for x in cache.layers if getattr(x, "keys", None) is not None]
        return self.attention(layers[alike.index(part.layer)], part)

    def attention(self, layer, part):
        values = (layer.keys if part.name in ("k", "latent") else layer.values)[0]
        if part.name == "k" and self.model.config.model_type == "llama4_text":
            # vLLM reorders the weights, so that each rotated pair lies half a vector apart.
            values = values.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        if part.name == "rope" and not getattr(self.model.config, "mla_use_nope", False):
            # transformers stores each rotated pair half a vector apart, and vLLM side by side.
            values = values.unflatten(2, (2, -1)).transpose(2, 3).flatten(2)
        return values

    def recurrent(self, layer, part):
        conv = layer.conv_states[0][0]
        if part.name == "ring":
            # transformers keeps the older token first, and vLLM the even position.
            return conv.T.roll(self.tokens, dims=0)[None]
        if part.name == "delayed":
            return layer.recurrent_states[0].view(1, 1, -1)
        if part.name != "conv":
            ssm = layer.recurrent_states[0][0]
            is_delta_net = hasattr(self.model.config, "linear_conv_kernel_dim")
            ssm = ssm.transpose(1, 2) if is_delta_net else ssm
            if part.name == "ssm":
                return ssm
            by_head = ssm.shape[0] * ssm.shape[1]
            by_group = (len(conv) - by_head) // 2
            widths = {"conv.x": by_head, "conv.B": by_group, "conv.C": by_group}
            if is_delta_net:
                widths = {"conv.q": by_group, "conv.k": by_group, "conv.v": by_head}
            conv = dict(zip(widths, conv.split(list(widths.values())), strict=True))[part.name]
        # transformers keeps one tap more than the next token needs.
        return conv[:, 1:].unflatten(0, (-1, part.lanes)).transpose(1, 2)

    def draft_layer(self):
        """transformers has no MTP. The toy's draft layer is a copy of layer 1, so that runs it."""
        weights = load_file(self.path / "model.safetensors")

        def normed(values, name):
            weight = 1 + weights[f"mtp.pre_fc_norm_{name}.weight"]
            return torch.rms_norm(values, weight.shape, weight, self.model.config.rms_norm_eps)

        following = self.model.get_input_embeddings()(torch.tensor([[*TOKENS[1:], 0]]))
        halves = [
            normed(following[:, : self.tokens], "embedding"),
            normed(self.output.last_hidden_state, "hidden"),
        ]
        inputs = torch.cat(halves, dim=2) @ weights["mtp.fc.weight"].T
        with self.model.base_model.layers[1].register_forward_pre_hook(lambda *_: (inputs,)):
            return self.run().past_key_values.layers[1]
