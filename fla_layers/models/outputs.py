"""transformers' outputs, with the loss of the indexers."""

from dataclasses import dataclass

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, SequenceClassifierOutput


@dataclass
class FLAModelOutput(BaseModelOutputWithPast):
    indexer_loss: Tensor | None = None


@dataclass
class FLACausalLMOutput(CausalLMOutputWithPast):
    indexer_loss: Tensor | None = None


@dataclass
class FLAClassifierOutput(SequenceClassifierOutput):
    indexer_loss: Tensor | None = None
