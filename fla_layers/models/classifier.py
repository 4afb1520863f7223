"""What the classifiers of sequences and of tokens have in common."""

from typing import Any, ClassVar, cast

from torch import nn

from fla_layers.models.base import FLAPreTrainedModel
from fla_layers.models.config import FLAConfig
from fla_layers.models.decoder import FLAModel
from fla_layers.models.inputs import check_other_arguments


class Classifier(FLAPreTrainedModel):
    """An `FLAModel` as `model`, and `score`, which maps its states to `config.num_labels` logits."""

    _score_has_bias: ClassVar[bool]

    def __init__(self, config: FLAConfig) -> None:
        super().__init__(config)
        self.num_labels = cast(int, config.num_labels)
        self.model = FLAModel(config)
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=self._score_has_bias)
        self.post_init()

    def _decode(self, use_cache: bool | None, others: dict[str, Any], **arguments: Any) -> Any:
        """`others` are the keywords that the classifier's `forward` does not name."""
        check_other_arguments(others)
        if use_cache:
            raise ValueError("use_cache is True, expected False: a classifier reads each sequence in one call")
        return self.model(use_cache=False, return_dict=True, **arguments, **others)
