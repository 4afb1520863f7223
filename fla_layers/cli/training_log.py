"""Read the log that a run saves with its model."""

import json
from pathlib import Path
from typing import Any

LOG_NAME = "training_log.json"


def read_json(file: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_log(file: Path) -> dict[str, Any]:
    """Empty unless `train` wrote the file; other programs use its name too."""
    log = read_json(file)
    return log if log.keys() >= {"held_out_loss", "tokens_per_second", "settings", "history"} else {}


def trained_length(log: dict[str, Any]) -> int | None:
    """The longest sequence that the model was trained on, as far as its log tells."""
    return log.get("trained_length") or log.get("settings", {}).get("sequence_length")
