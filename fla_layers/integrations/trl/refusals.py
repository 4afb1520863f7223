"""The options, data and models with which the trainers would not give TRL's results."""

import inspect
from typing import Any

from torch import nn

from fla_layers.integrations.shared_prefix.logprobs import check_can_score
from fla_layers.integrations.shared_prefix.refusals import language_model
from fla_layers.integrations.shared_prefix.routes import route_for
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes, refusal

_OWN_SAMPLER = "it samples from a cache of its own. Another engine can be called from rollout_func"
_SHARDED = "only DistributedDataParallel is supported across processes"
# Each must be off.
_OPTIONS = {
    "use_vllm": _OWN_SAMPLER,
    "use_transformers_continuous_batching": _OWN_SAMPLER,
    "use_liger_kernel": "Liger replaces the layers once training has begun. fla_layers.patch fuses the same ones",
    "activation_offloading": "its hooks on the output layer are not supported. Gradient checkpointing is",
    "neftune_noise_alpha": "a shared token would get one noise for all rows",
    "torch_compile": "each prefix tree has its own shapes",
    "deepspeed": _SHARDED,
    "fsdp": _SHARDED,
    "parallelism_config": _SHARDED,
}
_NOISE = ("dropout", "jitter_noise")  # how the names of such rates end


def check_arguments(trainer: type, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments of the constructor, before that loads a model or starts a server."""
    given = inspect.signature(trainer).bind(*args, **kwargs).arguments
    for name, reason in _OPTIONS.items():
        if value := getattr(given.get("args"), name, None):
            raise CannotSharePrefixes(f"{name} is {value!r}, expected it off: {reason}")
    evaluation = given.get("eval_dataset")
    for dataset in (
        given.get("train_dataset"),
        *(evaluation.values() if isinstance(evaluation, dict) else [evaluation]),
    ):
        for column in {"image", "images"}.intersection(getattr(dataset, "column_names", None) or ()):
            raise CannotSharePrefixes(f"a dataset has the column {column}, expected only text")


def check_trainer(trainer: Any) -> None:
    """`accelerate launch` can turn on what the config leaves off."""
    state = trainer.accelerator.state
    launched = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled,
        "parallelism_config": trainer.accelerator.parallelism_config is not None,
        "torch_compile": state.dynamo_plugin.backend != "NO",
    }
    for name, is_on in launched.items():
        if is_on:
            raise CannotSharePrefixes(f"accelerate turns on {name}, expected it off: {_OPTIONS[name]}")
    for model in (trainer.model, trainer.ref_model):
        if model is not None:
            check_can_score(model)
            route_for(language_model(model))
    _check_rows_are_treated_alike(trainer.model)


def _check_rows_are_treated_alike(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout) and module.p:
            raise refusal(model, f"{path} has a dropout of {module.p}, drawn for each row. Set disable_dropout=True")
        for name, rate in vars(module).items():
            if name.endswith(_NOISE) and isinstance(rate, float) and rate:
                raise refusal(model, f"{path}.{name} is {rate}, expected 0: its noise is drawn for each row")
        if getattr(module, "has_auxiliary_loss", False) and getattr(module, "indexer_learns", True):
            raise refusal(model, f"the loss of the indexer in {path} would count a shared token once. Freeze it")


def check_left_padding_is_harmless(model: nn.Module) -> None:
    """TRL scores left-padded prompts without `position_ids`, which only relative positions forgive."""
    for path, module in language_model(model).get_decoder().named_modules():
        if type(module) is nn.Embedding and path.endswith(("wpe", "position_embeddings")):
            raise refusal(model, f"{path} holds absolute positions, in which TRL counts a prompt's left padding")
