"""Writes random checkpoints in fla's format, and computes their logits in float64. It uses none of the package."""

import json
import math

import torch
from safetensors.torch import save_file

from tests.models.oracle import document_logits

# The rest is left to fla's defaults. The head sizes are those of the layer tests, so no new kernel is compiled.
SMALL = {"model_type": "gla", "vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 48}
TOKENS = torch.tensor([7, 41, 3, 3, 29, 0, 18, 49, 11])


def softmax_group(config, layer):
    attn = config.get("attn") or []
    return next((group for group in ([attn] if isinstance(attn, dict) else attn) if layer in group["layers"]), None)


def gla_shapes(config):
    size, heads = config["hidden_size"], config.get("num_heads", 4)
    kv_heads = config.get("num_kv_heads") or heads
    key, value = int(size * config.get("expand_k", 0.5) / heads), int(size * config.get("expand_v", 1) / heads)
    widths = {"q": heads * key, "k": kv_heads * key, "v": kv_heads * value}
    shapes = {f"{name}_proj.weight": [width, size] for name, width in widths.items()}
    shapes |= {"gk_proj.0.weight": [16, size], "gk_proj.1.weight": [widths["k"], 16], "gk_proj.1.bias": [widths["k"]]}
    shapes["o_proj.weight"] = [size, heads * value]
    if config.get("use_output_gate", True):
        shapes["g_proj.weight"] = [heads * value, size]
    if config.get("elementwise_affine", True):
        shapes["g_norm.weight"] = [value]
    if config.get("use_short_conv"):
        convolved = {"h": size} if config.get("share_conv_kernel") else widths
        shapes |= {f"{name}_conv1d.weight": [width, 1, config.get("conv_size", 4)] for name, width in convolved.items()}
    return shapes


def delta_shapes(config):
    is_kda, size = config["model_type"] == "kda", config["hidden_size"]
    key_heads, key = config.get("num_heads", 16 if is_kda else 6), config.get("head_dim", 128 if is_kda else 256)
    heads, value = config.get("num_v_heads") or key_heads, int(key * config.get("expand_v", 1 if is_kda else 2))
    widths = {"q": key_heads * key, "k": key_heads * key, "v": heads * value}
    shapes = {f"{name}_proj.weight": [width, size] for name, width in (widths | {"b": heads}).items()}
    shapes |= {"A_log": [heads], "o_norm.weight": [value], "o_proj.weight": [size, widths["v"]]}
    if config.get("use_short_conv", True):
        shapes |= {f"{name}_conv1d.weight": [width, 1, config.get("conv_size", 4)] for name, width in widths.items()}
    if is_kda:
        for name, width in {"f": heads * key, "g": widths["v"]}.items():
            shapes |= {f"{name}_proj.0.weight": [value, size], f"{name}_proj.1.weight": [width, value]}
        return shapes | {"dt_bias": [heads * key], "g_proj.1.bias": [widths["v"]]}
    if config.get("use_gate", True):
        shapes["g_proj.weight"] = [widths["v"], size]
    return shapes | {"dt_bias": [heads], "a_proj.weight": [heads, size]}


def softmax_shapes(size, group):
    kv_width = size // group["num_heads"] * (group.get("num_kv_heads") or group["num_heads"])
    widths = {"q": size, "k": kv_width, "v": kv_width, "o": size}
    biased = "qkv" * group.get("qkv_bias", False) + "o" * group.get("o_bias", False)
    shapes = {f"{name}_proj.weight": [width, size] for name, width in widths.items()}
    return shapes | {f"{name}_proj.bias": [widths[name]] for name in biased}


def random_weights(config):
    """Under the names of the oracle, which are fla's without `fuse_norm`."""
    size, vocabulary = config["hidden_size"], config.get("vocab_size", 32000)
    inner = config["intermediate_size"] or 256 * math.ceil(2 * size * (config.get("hidden_ratio") or 4) // 3 / 256)
    shapes = {"model.embeddings.weight": [vocabulary, size], "model.norm.weight": [size]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = [vocabulary, size]
    for layer in range(config["num_hidden_layers"]):
        group = softmax_group(config, layer)
        recurrent_shapes = gla_shapes if config["model_type"] == "gla" else delta_shapes
        mixer = recurrent_shapes(config) if group is None else softmax_shapes(size, group)
        block = {f"attn.{name}": shape for name, shape in mixer.items()}
        block |= {"attn_norm.weight": [size], "mlp_norm.weight": [size], "mlp.down_proj.weight": [size, inner]}
        block |= {"mlp.gate_proj.weight": [inner, size], "mlp.up_proj.weight": [inner, size]}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return {name: torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()}


def expected_logits(config, weights):
    layers, config = [], {"num_heads": {"gated_deltanet": 6, "kda": 16}.get(config["model_type"], 4)} | config
    for layer in range(config["num_hidden_layers"]):
        group = softmax_group(config, layer)
        options = config if group is None else group | {"window": group.get("window_size")}
        layers.append({name: value for name, value in options.items() if name != "norm_eps"})
    exact = {name: tensor.double() for name, tensor in weights.items()}
    return document_logits(exact, TOKENS, layers, config.get("norm_eps", 1e-6))


def as_saved(config, weights):
    if config.get("fuse_norm", True) and config.get("use_output_gate", True):
        return {name.replace(".g_norm.", ".g_norm_swish_gate."): tensor for name, tensor in weights.items()}
    return dict(weights)


def with_fused_mlp(tensors):
    """The layout before February 2025."""
    fused = {name: tensor for name, tensor in tensors.items() if "up_proj" not in name}
    for name in tensors.keys() - fused.keys():
        gate = name.replace("up_proj", "gate_proj")
        fused[gate] = torch.cat([tensors[gate], tensors[name]])
    return fused


def write(folder, config, tensors, file="model.safetensors", shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stem, suffix = file.rsplit(".", 1)
    files = [file] if shards == 1 else [f"{stem}-{n + 1:05}-of-{shards:05}.{suffix}" for n in range(shards)]
    file_of = {name: files[index % shards] for index, name in enumerate(tensors)}
    for shard in files:
        save = torch.save if suffix == "bin" else save_file
        save({name: tensor for name, tensor in tensors.items() if file_of[name] == shard}, folder / shard)
    if shards > 1:
        (folder / f"{file}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    return folder


def write_random(folder, **options):
    """Returns the checkpoint's logits for TOKENS."""
    config = SMALL | options
    weights = random_weights(config)
    write(folder, config, as_saved(config, weights))
    return expected_logits(config, weights)


def hub_folder(cache, hub_id, revision="main"):
    """Where a Hub cache keeps the files of that repository."""
    repository, commit = cache / f"models--{hub_id.replace('/', '--')}", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit
