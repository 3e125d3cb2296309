"""RoBERTa and XLM-R: BERT whose positions are counted from after the padding token's id."""

from dataclasses import replace
from typing import Any, ClassVar

from hotshoe_models.bert import Bert


class Roberta(Bert):
    """The RoBERTa and XLM-R encoder."""

    names = replace(
        Bert.names,
        base="roberta",
        heads=("classifier", "lm_head"),
        renames={**Bert.names.renames, "pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    )
    example_config: ClassVar = {**Bert.example_config, "model_type": "roberta"}

    def first_position_row(self, config: Any) -> int:
        return int(config.pad_token_id) + 1
