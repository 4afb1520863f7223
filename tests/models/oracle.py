"""The language model in float64, one document at a time. It shares no code with the package."""

from tests.layers.oracle import mix_document, rms_norm, silu


def document_logits(weights, tokens, layer_options, norm_eps=1e-6):
    """Maps [T] tokens to [T, vocabulary]. `layer_options` has a dict for each block."""
    hidden = weights["model.embeddings.weight"][tokens]
    for index, options in enumerate(layer_options):
        block = weights_under(weights, f"model.layers.{index}.")
        normed = rms_norm(hidden, block["attn_norm.weight"], norm_eps)
        hidden = hidden + mix_document(weights_under(block, "attn."), normed, norm_eps=norm_eps, **options)
        normed = rms_norm(hidden, block["mlp_norm.weight"], norm_eps)
        gated = silu(normed @ block["mlp.gate_proj.weight"].T) * (normed @ block["mlp.up_proj.weight"].T)
        hidden = hidden + gated @ block["mlp.down_proj.weight"].T
    head = weights.get("lm_head.weight", weights["model.embeddings.weight"])
    return rms_norm(hidden, weights["model.norm.weight"], norm_eps) @ head.T


def next_token_loss(logits, labels):
    terms = [
        logits[row, t].exp().sum().log() - logits[row, t, labels[row, t + 1]]
        for row in range(labels.shape[0])
        for t in range(labels.shape[1] - 1)
        if labels[row, t + 1] != -100
    ]
    return sum(terms) / len(terms)


def weights_under(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
