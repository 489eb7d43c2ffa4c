"""Small seeded models with an indexer, and how `transformers` comes to choose the same tokens."""

import functools
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.host import shrunk

DENSE_MLA = {
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    # vLLM routes as `transformers` does only with these, which the published configs have.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# With fewer heads, many tokens score exactly 0, and each library breaks those ties in its own way.
_SIZES = DENSE_MLA | {"index_topk": 64, "index_n_heads": 16}
MODELS = {
    "deepseek_v32": {},
    # Its last layer has no indexer, and takes the choice of the layer before.
    "glm_moe_dsa": {"index_topk_freq": 2, "indexer_rope_interleave": True},
    "hy_v4": {"n_group": 1},
}
_BLOCK_SPARSE = {
    "num_hidden_layers": 3,
    "head_dim": 128,
    "index_n_heads": 2,
    # Two pages of 128 tokens, of which one is always the last.
    "index_topk_blocks": 2,
    "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
    "mlp_layer_types": ["dense", "sparse", "dense"],
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "dense_intermediate_size": 128,
    "shared_intermediate_size": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
}


def build(model_type, folder, **changes):
    path = shrunk.build(model_type, folder, **_SIZES | MODELS[model_type] | changes)
    if model_type == "hy_v4":
        weights = load_file(file := path / "model.safetensors")
        save_file({_as_published(name): weight for name, weight in weights.items()}, file)
    return path


def build_block_sparse(folder):
    """MiniMax M3 with no vision, as vLLM loads it and as `transformers` does."""
    theirs = shrunk.build("minimax_m3_vl_text", Path(folder, "transformers"), **_BLOCK_SPARSE)
    ours = Path(shutil.copytree(theirs, Path(folder, "vllm"), dirs_exist_ok=True))
    config = json.loads((ours / "config.json").read_text())
    config["architectures"] = ["MiniMaxM3SparseForCausalLM"]
    (ours / "config.json").write_text(json.dumps(config))
    weights = load_file(theirs / "model.safetensors").items()
    unfused = {name: part.clone() for named in weights for name, part in _unfused(*named)}
    save_file(unfused, ours / "model.safetensors")
    return ours, theirs


def _unfused(name, weight):
    name = re.sub(r"mlp\.(?=experts|gate\.|shared)", "block_sparse_moe.", name)
    name = name.replace("gate.e_score", "e_score").replace("indexer.", "index_")
    if ".experts." in name:
        for expert, whole in enumerate(weight):
            parts = ("w1", "w3") if "gate_up" in name else ("w2",)
            for part, values in zip(parts, whole.chunk(len(parts)), strict=True):
                yield f"{name.rpartition('.')[0]}.{expert}.{part}.weight", values
    elif "gate_up" in name:
        yield from zip(
            (name.replace("gate_up", p) for p in ("gate", "up")), weight.chunk(2), strict=True
        )
    else:
        yield name, weight


def _as_published(name):
    """`transformers` saves HYV4 under other names than it loads."""
    name = re.sub(r"hc_pre\.(hc_\w+_layer)", r"\1.hc_pre", name).replace(
        "hc_pre.hc_head", "hc_head"
    )
    return re.sub(r"(mlp|experts)\.linear_gate", r"\1.gate_proj", name)


def round_the_index(model):
    """`transformers` scores unrounded queries and keys, and so would choose a few other tokens."""
    rounded = _to_bfloat16 if hasattr(model.config, "index_topk_blocks") else _to_fp8
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.forward = functools.partial(_run_rounding, module.forward, rounded)
    return model


def _run_rounding(forward, rounded, *args, **kwargs):
    class RoundingTheFirstProduct(torch.overrides.TorchFunctionMode):
        is_done = False

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.matmul and not self.is_done:
                self.is_done, args = True, (rounded(args[0]), rounded(args[1].mT).mT)
            return function(*args, **kwargs or {})

    with RoundingTheFirstProduct():
        return forward(*args, **kwargs)


def _to_bfloat16(vectors):
    return vectors.bfloat16().float()


def _to_fp8(vectors):
    _, exponent = torch.frexp(vectors.abs().amax(-1, keepdim=True) / 448)
    return (vectors / 2.0**exponent).to(torch.float8_e4m3fn).float() * 2.0**exponent
