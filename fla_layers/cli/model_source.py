"""Checks on where a saved model comes from, quick enough to run before transformers is imported."""

import re
from pathlib import Path

from fla_layers.cli.console import CommandError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def check_model_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise CommandError(f"{folder} is not a folder; --model takes the folder that holds config.json")
    for name, part in [("config.json", "model"), ("tokenizer_config.json", "tokenizer")]:
        if not (folder / name).is_file():
            raise CommandError(f"{folder} holds no saved {part}: {name} is missing")


def check_folder_or_hub_id(source: str) -> None:
    path = Path(source)
    if source and path.exists():
        check_model_folder(path)
    # If `runs` is a folder here, `runs/typo` is a mistake and not worth a trip to the Hub.
    elif not HUB_ID.fullmatch(source) or path.parent.is_dir():
        raise CommandError(f"the model folder {source!r} does not exist")
