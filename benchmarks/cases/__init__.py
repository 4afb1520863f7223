"""To benchmark another op, add a file of cases with its `SUITES`, and list it here."""

from importlib import import_module

from benchmarks.runner import Suite

# By the file that holds each. They load on demand, so that timing an op does not import transformers.
OP_SUITES = {
    **dict.fromkeys(["gla", "gla-ragged", "gla-variants", "gla-length", "gla-decode", "gla-cpu"], "gla"),
    **dict.fromkeys(["delta", "delta-decode"], "delta"),
    "fused": "fused",
    "scans": "scans",
    "scans-small": "scans",
    "merge": "merge",
    "cascade": "cascade",
    "attention": "attention",
    "neighborhood": "sparse",
    "sparse": "sparse",
}
SUITES = OP_SUITES | {
    "delta-accuracy": "delta_accuracy",
    "generation": "generation",
    "training": "training",
    "context-parallel": "training",
    "train-command": "train_command",
    "cold-step": "cold_step",
    "patch": "patch",
    "parity": "parity",
    "trl": "trl",
    "trl-cpu": "trl",
    "llama-1b": "shared_prefix",
    "smollm2": "shared_prefix",
    "logprobs": "logprobs",
    "hybrid-prefixes": "hybrid_prefixes",
}


def load_suite(name: str) -> Suite:
    return import_module(f"{__name__}.{SUITES[name]}").SUITES[name]
