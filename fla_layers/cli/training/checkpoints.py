"""The `checkpoints` folder of a run. A checkpoint has its name only while it is complete."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.token_file import TokenFile

FORMAT = 1
RUN_NAME = "run.json"
OPTIMIZER_NAME = "optimizer.safetensors"
TRAINER_STATE_NAME = "trainer_state.json"
ONLY_FOR_RESUMING = (RUN_NAME, OPTIMIZER_NAME, TRAINER_STATE_NAME)


@dataclass(frozen=True)
class Checkpoint:
    """What `run.json` says about a folder that also holds a model."""

    folder: Path
    step: int
    settings: dict[str, Any]
    sequences_per_step: int
    tokens: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            saved = json.loads((folder / RUN_NAME).read_bytes())
            if (version := saved.pop("format")) != FORMAT:
                raise CommandError(f"{folder} has checkpoint format {version}; upgrade fla-layers to resume it")
            json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # the Trainer would start over, or crash
            return cls(folder, **saved)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(folder, error) from error

    def token_file(self, path: Path) -> TokenFile:
        return TokenFile(path, **self.tokens)

    def write(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / RUN_NAME, {"format": FORMAT, **fields})


def damaged(folder: Path, cause: object) -> CommandError:
    return CommandError(f"the checkpoint {folder} is damaged ({cause}); move it away to resume from an earlier one")


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


class Checkpoints:
    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / "checkpoints"
        self.tokens = self.folder / "tokens.bin"
        self.new_tokens = self.folder / "tokens.incomplete"
        self._scratch = self.folder / "incomplete"

    def complete(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def check_ours(self) -> None:
        """A folder that only has the name of a checkpoint must be neither resumed nor deleted."""
        for folder in self.complete():
            if not (folder / RUN_NAME).is_file():
                raise CommandError(f"{folder} has no {RUN_NAME}; move it away, or choose another --output-dir")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other runs out. If the run ends with no checkpoint, nothing of it stays."""
        created = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "run.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise CommandError(f"another run is training into {self.folder.parent}") from None
        except NotImplementedError:
            report(f"warning: {self.folder} cannot be locked, so start no second run there")
        try:
            yield
        finally:
            self.new_tokens.unlink(missing_ok=True)
            if not self.complete():
                self.tokens.unlink(missing_ok=True)
            lock.release()
            with suppress(OSError):  # a folder that holds something else stays
                Path(lock.lock_file).unlink(missing_ok=True)
                for folder in created:
                    folder.rmdir()

    @contextmanager
    def _empty_scratch(self) -> Iterator[Path]:
        """An empty folder that does not outlast the block. What a killed run left in it is cleared."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        try:
            yield self._scratch
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """Yields a folder that becomes the checkpoint of `step` if the block succeeds."""
        with self._empty_scratch() as new:
            yield new
            for file in new.rglob("*"):
                _flush_to_disk(file)
            new.rename(self.folder / f"step-{step}")

    def keep_newest(self, count: int) -> None:
        for checkpoint in self.complete()[::-1][count:]:
            with self._empty_scratch() as discarded:
                checkpoint.rename(discarded / checkpoint.name)


def _flush_to_disk(file: Path) -> None:
    """Without this, a machine that goes down may keep a rename and lose the contents."""
    if file.is_file():
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
