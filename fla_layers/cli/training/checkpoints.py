"""The `checkpoints` folder of a run. A checkpoint has its name only while it is complete."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from fla_layers.cli.checksums import checksums, first_difference, folder_checksums
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.token_file import TokenFile
from fla_layers.cli.output_folder import ADAPTER_CONFIG_NAME, CONFIG_NAME, read_json

FORMAT = 2
RUN_NAME = "run.json"
OPTIMIZER_NAME = "optimizer.safetensors"
TRAINER_STATE_NAME = "trainer_state.json"
ONLY_FOR_RESUMING = (RUN_NAME, OPTIMIZER_NAME, TRAINER_STATE_NAME)
TOKENIZER_FILES = ("tokenizer*.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
CHECKSUMMED_FILES = (CONFIG_NAME, ADAPTER_CONFIG_NAME, "*.safetensors", TRAINER_STATE_NAME, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Checkpoint:
    """What `run.json` says about a folder that also holds a model."""

    folder: Path
    step: int
    settings: dict[str, Any]
    sequences_per_step: int
    tokens: dict[str, Any]
    replaces: list[str]  # stamps of the files in the output folder that the run may replace
    all_splits: bool = True  # a run that began in format 1 also reads the test data in its folders
    # Checksums, which format 1 lacks: of the data, model and tokenizer that the flags named, and of this folder.
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    eval_tokens: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            saved = json.loads((folder / RUN_NAME).read_bytes())
            if (version := saved.pop("format")) not in range(1, FORMAT + 1):
                raise CommandError(f"{folder} has checkpoint format {version}; upgrade fla-layers to resume it")
            if json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"] != saved["step"]:
                raise ValueError(f"{TRAINER_STATE_NAME} is of another step")
            return cls(folder, **saved)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(folder, error) from error

    def token_file(self, flag: str) -> TokenFile:
        """That of "data" or of "eval_data"."""
        saved: Any = self.tokens if flag == "data" else self.eval_tokens
        return TokenFile(token_path(self.folder.parent, saved["sha256"]), **saved)

    def has_its_tokens(self, flag: str) -> bool:
        tokens = self.token_file(flag)
        return tokens.is_on_disk() and checksums([tokens.path])[tokens.path] == tokens.sha256

    def check_unchanged(self) -> None:
        if self.files and (change := first_difference(folder_checksums(self.folder, CHECKSUMMED_FILES), self.files)):
            raise damaged(self.folder, change)

    def write(self) -> None:
        """Once the folder's other files are written."""
        complete = replace(self, files=folder_checksums(self.folder, CHECKSUMMED_FILES))
        fields = {name: value for name, value in asdict(complete).items() if name != "folder"}
        write_json(self.folder / RUN_NAME, {"format": FORMAT, **fields})


def token_path(checkpoints: Path, sha256: str) -> Path:
    """Named by its contents, so that no run reads another's."""
    return checkpoints / f"tokens-{sha256[:16]}.bin"


def damaged(folder: Path, cause: object) -> CommandError:
    return CommandError(f"the checkpoint {folder} is damaged ({cause}); move it away to resume from an earlier one")


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


class Checkpoints:
    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / "checkpoints"
        self.new_tokens = self.folder / "tokens.incomplete"
        self._superseded: list[Path] = []
        self._overwrite_marker = self.folder / "overwrite.pending"
        self._made_marker = False

    def complete(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._named(r"step-\d+") if path not in self._superseded]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def check_ours(self) -> None:
        """A folder that only has the name of a checkpoint must be neither resumed nor deleted."""
        for folder in self.complete():
            if "format" not in read_json(folder / RUN_NAME):
                raise CommandError(
                    f"{folder} has no {RUN_NAME} that fla-layers can read; move it away, or choose another --output-dir"
                )

    def check_not_superseded(self) -> None:
        if self._overwrite_marker.exists():
            raise CommandError(
                f"cannot resume: a run with --overwrite ended before its first checkpoint, and {self.complete()[-1]}"
                " belongs to the run before it. Start the new run again with --overwrite and without --resume,"
                f" or delete {self._overwrite_marker} to resume the earlier one"
            )

    def supersede(self) -> None:
        """Those there now are an earlier run's, and go when this run has one of its own."""
        self._superseded = self.complete()
        if self._superseded and not self._overwrite_marker.exists():
            self._overwrite_marker.touch()
            self._made_marker = True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other runs out. If the run ends with no checkpoint, nothing of it stays."""
        created = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self._lock()
        earlier_tokens = self._token_files()
        try:
            yield
        except CommandError:  # a refused run takes nothing's place
            if self._made_marker:
                self._overwrite_marker.unlink(missing_ok=True)
            raise
        finally:
            self.new_tokens.unlink(missing_ok=True)
            if not self.complete():
                self.delete_tokens(keep=earlier_tokens)
            lock.release()
            with suppress(OSError):  # a folder that holds something else stays
                Path(lock.lock_file).unlink(missing_ok=True)
                for folder in created:
                    folder.rmdir()

    @contextmanager
    def adding(self, step: int, keep: int) -> Iterator[Path]:
        """Yields a folder that becomes the checkpoint of `step` if the block succeeds. The newest `keep` stay."""
        with _scratch(self.folder / "step.incomplete") as new, _scratch(self.folder / "step.discarded") as discarded:
            yield new
            for file in filter(Path.is_file, new.rglob("*")):
                with file.open("r+b") as opened:  # or a machine that goes down may keep the rename and lose these
                    os.fsync(opened.fileno())
            while self._superseded:
                old = self._superseded.pop(0)
                old.rename(discarded / old.name)
            self._overwrite_marker.unlink(missing_ok=True)
            new.rename(self.folder / f"step-{step}")
            for old in self.complete()[:-keep]:
                old.rename(discarded / old.name)

    def delete_tokens(self, keep: Collection[Path] = ()) -> None:
        for file in self._token_files():
            if file not in keep:
                file.unlink()

    def _lock(self) -> BaseFileLock:
        lock: BaseFileLock = FileLock(self.folder / "run.lock")
        try:
            try:
                lock.acquire(blocking=False)
            except NotImplementedError:  # a file system without flock, as Lustre may be mounted
                Path(lock.lock_file).unlink(missing_ok=True)
                lock = SoftFileLock(self.folder / "run.softlock")
                lock.acquire(blocking=False)
        except Timeout:
            raise CommandError(
                f"another run is training into {self.folder.parent}; if none is, delete {lock.lock_file}"
            ) from None
        return lock

    def _token_files(self) -> list[Path]:
        return self._named(r"tokens-[0-9a-f]{16}\.bin")

    def _named(self, pattern: str) -> list[Path]:
        return [path for path in self.folder.glob("*") if re.fullmatch(pattern, path.name)]


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """An empty folder that does not outlast the block. What a killed run left in it is cleared."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
