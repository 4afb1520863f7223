"""The folder that a run saves into. What it holds is replaced only on request, and only by a complete model."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fla_layers.cli.console import CommandError

LOG_NAME = "training_log.json"
PLOT_NAME = "training_loss.png"

# Wider than what a run writes: a leftover shard or token table would be loaded along with the new model.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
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
    arriving = sorted(new.iterdir())
    leaving = {*_model_files(folder), *(folder / file.name for file in arriving if (folder / file.name).exists())}
    moves = [(file, old / file.name) for file in leaving] + [(file, folder / file.name) for file in arriving]
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
    new.rmdir()
    shutil.rmtree(old)


def _model_files(folder: Path) -> list[Path]:
    return [file for pattern in MODEL_FILES for file in folder.glob(pattern)]
