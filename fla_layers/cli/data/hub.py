"""Stream the text column of a data set on the Hugging Face Hub."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data import parquet_files, records
from fla_layers.cli.data.formats import FORMATS, REFUSED, ending
from fla_layers.cli.model_source import HUB_ID


def is_hub_id(name: str, hub_flags_given: bool) -> bool:
    if not HUB_ID.fullmatch(name) or os.path.lexists(name):
        return False
    # data/train.csv is a mistyped path and not worth a trip to the Hub; so is data/trian if `data` is a folder here.
    path = Path(name)
    return hub_flags_given or not (path.parent.is_dir() or ending(path) in FORMATS | REFUSED or path.suffix == ".gz")


@dataclass(frozen=True)
class HubDataset:
    name: str
    config: str | None
    split: str
    wanted_column: str | None

    def texts(self) -> Iterator[str]:
        report(f"Streaming {self.name} from the Hub, as it is no file or folder here")
        builder = self._builder()
        number = 1
        try:
            rows = self._rows(builder)
            # Where the columns are not declared, the first row tells them.
            column = records.choose_column(rows.column_names or list(next(iter(rows), {})), self.wanted_column)
            for value in self._values(builder, column):
                yield records.checked_text(value, column)
                number += 1
        except CommandError:
            raise
        except records.RecordError as error:
            raise CommandError(f"{self.name}, row {number}: {error}") from None
        except Exception as error:  # the libraries underneath share no narrower type
            raise CommandError(f"{self.name}, row {number} or soon after: cannot be read ({error})") from error

    def _values(self, builder: Any, column: str) -> Iterator[object]:
        if builder.name == "parquet" and builder.config.filters is None:
            return _parquet_values(builder.config.data_files[self.split], column)
        if builder.name == "csv":
            builder.config.converters = {column: str}  # or pandas would read NA as a null and 007 as a number
        # Selecting spares us the decoding of pictures and sound.
        return (row[column] for row in self._rows(builder).select_columns([column]))

    def _builder(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset_builder(self.name, self.config)
        except Exception as error:
            reason = str(error).partition("Example of usage")[0].strip()  # that example is for Python programs
            if isinstance(error, ValueError) and reason.startswith(("Config name", "BuilderConfig")):
                raise CommandError(f"{self.name}: {reason}; choose one with --dataset-config") from error
            raise CommandError(
                f"{self.name} is no file or folder here, and cannot be loaded from the Hub: {reason}"
            ) from error

    def _rows(self, builder: Any) -> Any:
        splits = builder.as_streaming_dataset()
        if self.split not in splits:
            found = records.listed([str(split) for split in splits])
            raise CommandError(f"{self.name} has no split {self.split!r} among {found}; choose one with --split")
        return splits[self.split]


def _parquet_values(urls: Sequence[str], column: str) -> Iterator[object]:
    """The library's own scan reads ahead in threads, which abort the process if it exits before they are done."""
    from datasets.utils.file_utils import xopen

    for url in urls:
        with xopen(url, "rb") as file:
            table = parquet_files.open_table(file)
            yield from parquet_files.column_values(table, records.choose_column(table.schema_arrow.names, column))
