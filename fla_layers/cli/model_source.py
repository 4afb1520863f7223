"""Checks on where a saved model or tokenizer comes from, quick enough to run before transformers is imported."""

import re
from pathlib import Path

from fla_layers.cli.console import CommandError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The Hub's oldest repositories, such as gpt2, have no owner. For --model such a name is more likely a mistyped folder.
OWNERLESS_HUB_ID = re.compile(r"\w[\w.-]*")


def check_model_folder(folder: Path, needs_tokenizer: bool = True) -> None:
    if not folder.is_dir():
        raise CommandError(f"{folder} is not a folder; --model takes the folder that holds config.json")
    if not (folder / "config.json").is_file():
        raise CommandError(f"{folder} holds no saved model: config.json is missing")
    if needs_tokenizer and not _holds_tokenizer(folder):
        raise CommandError(
            f"{folder} holds no saved tokenizer: tokenizer_config.json is missing; name one with --tokenizer"
        )


def check_folder_or_hub_id(source: str, needs_tokenizer: bool = True) -> None:
    if source and Path(source).exists():
        check_model_folder(Path(source), needs_tokenizer)
    elif not _may_be_on_the_hub(source):
        raise CommandError(f"the model folder {source!r} does not exist")


def check_tokenizer_source(source: str) -> None:
    path = Path(source)
    if not (source and path.exists()):
        if not (OWNERLESS_HUB_ID.fullmatch(source) or _may_be_on_the_hub(source)):
            raise CommandError(f"the tokenizer folder {source!r} does not exist")
    elif not path.is_dir():
        raise CommandError(f"{path} is not a folder; --tokenizer takes the folder that holds tokenizer_config.json")
    elif not _holds_tokenizer(path):
        raise CommandError(f"{path} holds no saved tokenizer: tokenizer_config.json is missing")


def _holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))


def _may_be_on_the_hub(source: str) -> bool:
    # If `runs` is a folder here, `runs/typo` is a mistake and not worth a trip to the Hub.
    return bool(HUB_ID.fullmatch(source)) and not Path(source).parent.is_dir()
