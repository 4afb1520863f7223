"""Read the text column of a Parquet file, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data import records
from fla_layers.cli.data.formats import READ_ERRORS, decompressed
from fla_layers.cli.data.records import RecordError

BUFFER_BYTES = 2**20
MAX_BATCH_ROWS = 256


def parquet_texts(
    stored: BinaryIO, name: str, wanted: str | None, on_bad_files: str = "error", **card: Any
) -> Iterator[str]:
    import pyarrow.parquet

    row = 0
    try:
        with ExitStack() as stack:
            if (content := decompressed(stored, name)) is not stored:  # Parquet is read from its end
                stored = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, stored)
            # By default a whole row group is loaded, and that may be the whole file.
            table = pyarrow.parquet.ParquetFile(
                stored, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            column = records.choose_column(table.schema_arrow.names, wanted)
            row = 1
            # One by one, so that bytes that are not UTF-8 are blamed on their own row.
            for value in _values(table, column, **card):
                yield records.checked_text(value.as_py(), column)
                row += 1
    except (RecordError, UnicodeDecodeError) as error:
        raise CommandError(f"{name}, row {row}: {error}" if row else f"{name}: {error}") from None
    except (pyarrow.ArrowException, *READ_ERRORS) as error:
        fault = f"{f'{name}, row {row} or soon after' if row else name}: cannot be read as Parquet ({error})"
        if on_bad_files == "error" or not isinstance(error, pyarrow.ArrowInvalid):
            raise CommandError(fault) from None
        report(f"Left out, as the data set's card says: {fault}")


def _values(table: Any, column: str, filters: Any = None, cast_to_text: bool = False) -> Iterator[Any]:
    """Without threads: those that read ahead abort the process if it exits before they are done."""
    from pyarrow.parquet import filters_to_expression

    groups = [filters] if filters and isinstance(filters[0][0], str) else filters or []
    columns = list({column, *(name for group in groups for name, _, _ in group)})
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(MAX_BATCH_ROWS, 1 + BUFFER_BYTES * group.num_rows // max(group.total_byte_size, 1))
        for batch in table.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False):
            values = (batch.filter(filters_to_expression(filters)) if filters else batch).column(column)
            yield from values.cast("large_string") if cast_to_text else values
