"""Hugging Face models. Importing this package registers them with the Auto classes."""

import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fla_layers.models.cache import FLACache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig
from fla_layers.models.decoder import FLAModel
from fla_layers.models.fla_checkpoint import load_fla_checkpoint
from fla_layers.models.sequence_classification import FLAForSequenceClassification
from fla_layers.models.shared_prefix import PrefixCache
from fla_layers.models.token_classification import FLAForTokenClassification

__all__ = [
    "FLACache",
    "FLAConfig",
    "FLAForCausalLM",
    "FLAForSequenceClassification",
    "FLAForTokenClassification",
    "FLAModel",
    "PrefixCache",
    "load_fla_checkpoint",
]

AutoConfig.register(FLAConfig.model_type, FLAConfig)
AutoModel.register(FLAConfig, FLAModel)
AutoModelForCausalLM.register(FLAConfig, FLAForCausalLM)
AutoModelForSequenceClassification.register(FLAConfig, FLAForSequenceClassification)
AutoModelForTokenClassification.register(FLAConfig, FLAForTokenClassification)
# With label smoothing, Trainer shifts the labels only for these names. Others would learn to copy their input.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[FLAConfig.model_type] = FLAForCausalLM.__name__
# `transformers serve` looks a saved model's class up on that module, which transformers replaces as it loads.
for _model in (FLAModel, FLAForCausalLM, FLAForSequenceClassification, FLAForTokenClassification):
    setattr(type(transformers), _model.__name__, _model)
