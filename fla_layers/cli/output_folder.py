"""The folder that a run saves into. What it holds is replaced only on request, and only by a complete model."""

import filecmp
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
LOG_NAME = "training_log.json"
PLOT_NAME = "training_loss.png"
STUB_NAME = "modeling_fla_layers.py"
MODEL_TYPE = "fla_layers"  # FLAConfig's, which takes seconds to import

# What `save_pretrained` writes for a model and a usual tokenizer.
SAVED_FILES = (
    CONFIG_NAME,
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
ADAPTER_FILES = (ADAPTER_CONFIG_NAME, "adapter_model.safetensors")
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# Wider than what a run writes: an adapter or a token table would be loaded along with the new model.
MODEL_FILES = (
    *SAVED_FILES,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    *ADAPTER_FILES,
    "adapter_model.bin",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    LOG_NAME,
    PLOT_NAME,
)


def check_writable(folder: Path) -> None:
    """Refuse now what would otherwise fail after training. Leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise CommandError(f"cannot save to {folder}: {nearest} is not a folder")
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise CommandError(f"cannot save to {folder}: {error.strerror}") from None


def stamps(folder: Path) -> list[str]:
    """Tells the model files there from any that take their place later, but not from faithful copies."""
    found = {file.name: file.stat() for file in _model_files(folder.resolve()) if file.exists()}
    return [f"{name}/{status.st_size}/{status.st_mtime_ns}" for name, status in found.items()]


def check_replaceable(folder: Path, replaceable: Collection[str], advice: str) -> None:
    if others := [stamp.split("/")[0] for stamp in stamps(folder) if stamp not in replaceable]:
        raise CommandError(f"{folder} already holds a model ({others[0]}); {advice}")


def check_only_ours(folder: Path, cleared: Collection[str], arriving: Collection[Path] = ()) -> None:
    """Refuse if a new model would displace a file that is no part of a model of ours.

    Args:
        cleared: Stamps of files that are known to be ours.
        arriving: Files of the new model, if known, since not all of their names are foreseeable.
    """
    folder = folder.resolve()
    ours = {STUB_NAME, *_our_files(folder), *(stamp.split("/")[0] for stamp in stamps(folder) if stamp in cleared)}
    new = {file.name: file for file in arriving}
    for file in _displaced(folder, new):
        if file.name not in ours and not (file.name in new and filecmp.cmp(file, new[file.name], shallow=False)):
            raise CommandError(
                f"{folder} already holds a model file ({file.name}) that is not part of a model of fla-layers, and"
                " that --overwrite will not delete; move it away, or choose another --output-dir"
            )


def holds_model_of(folder: Path, source: Path) -> bool:
    """Whether the model in `source` arrived in full, whatever its owner has done to it since."""
    arrived = all((folder / file.name).exists() for file in _model_files(source))
    logs = [each / LOG_NAME for each in (folder, source)]
    return arrived and all(log.is_file() for log in logs) and logs[0].read_bytes() == logs[1].read_bytes()


@contextmanager
def saving_into(folder: Path, replaceable: Collection[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose files take the place of the model in `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    new = Path(tempfile.mkdtemp(prefix="new-model-", dir=folder))
    try:
        yield new
        advice = "it appeared or changed during this run, whose model --resume --overwrite would put in its place"
        check_replaceable(folder, replaceable, advice)
    except BaseException:
        shutil.rmtree(new)
        raise
    _swap_in(new, folder)


def _swap_in(new: Path, folder: Path) -> None:
    # Old files are set aside and deleted last, so even a killed process leaves every one of them on disk.
    old = Path(tempfile.mkdtemp(prefix="old-model-", dir=folder))
    # The config and the log show whose the other files are, so they are the last to go and the first to come.
    order = {CONFIG_NAME: 0, LOG_NAME: 1}
    arriving = sorted(new.iterdir(), key=lambda file: (order.get(file.name, 2), file))
    leaving = _displaced(folder, (file.name for file in arriving))
    leaving.sort(key=lambda file: order.get(file.name, 2), reverse=True)
    moves = [(file, old / file.name) for file in leaving] + [(file, folder / file.name) for file in arriving]
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
    new.rmdir()
    shutil.rmtree(old)


def _our_files(folder: Path) -> set[str]:
    """Those of a model of this package's, or of any model or adapter that the log shows `train` to have saved."""
    log, kind = read_log(folder / LOG_NAME), read_json(folder / CONFIG_NAME).get("model_type")
    if kind is not None and kind in (MODEL_TYPE, log.get("model_type")):
        patterns: Iterable[str] = SAVED_FILES
    elif log and log["settings"].get("lora") and not (folder / CONFIG_NAME).exists():
        patterns = (*ADAPTER_FILES, *(name for name in SAVED_FILES if not name.startswith("model")))
    else:
        return set()
    names = {file.name for file in _model_files(folder, patterns) if file.is_file()}
    if log:
        names |= {LOG_NAME, PLOT_NAME, *log.get("tokenizer_files", ())}
    return names


def _displaced(folder: Path, arriving: Iterable[str]) -> list[Path]:
    names = {*arriving, *_our_files(folder)}
    named = [file for file in sorted(folder.glob("*")) if file.name in names]
    return list(dict.fromkeys(_model_files(folder) + named))


def _model_files(folder: Path, patterns: Iterable[str] = MODEL_FILES) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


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
