import numpy as np
import pytest
import torch

from examples import recall


def test_a_record_scores_each_key_once_on_the_value_that_was_listed():
    record = recall.make_record(9, np.random.default_rng(1))
    ids, labels = record["input_ids"], record["labels"]
    listed = dict(zip(ids[:18:2], ids[1:18:2], strict=True))
    asked = [(ids[place - 1], label) for place, label in enumerate(labels) if label != -100]
    assert len(listed) == 9 and sorted(asked) == sorted(listed.items()) and asked != list(listed.items())
    assert set(labels[:19]) == {-100}


def test_accuracy_is_the_share_of_values_that_the_token_before_predicts():
    class Repeater:
        device = "cpu"

        def __call__(self, ids):
            self.logits = torch.nn.functional.one_hot(ids + 1, 9).float()
            return self

    assert recall.accuracy(Repeater(), [{"input_ids": [1, 2, 3, 4, 5, 7], "labels": [-100, 2, -100, 4, 8, 7]}]) == 0.5


def test_the_example_trains_three_models_above_chance_and_plots_them(tmp_path, monkeypatch):
    monkeypatch.setattr(recall, "SYMBOLS", 8)
    results = recall.main([str(tmp_path), "--pairs", "1", "2", "--steps", "40", "--schedule", "constant"])
    assert list(results) == ["gla", "gated_delta", "hybrid"]
    assert all(scores[1] > 0.5 and scores[2] > 0.25 for scores in results.values()), results
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        recall.main([str(tmp_path)])
