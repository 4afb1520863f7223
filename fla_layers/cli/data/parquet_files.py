"""Read the text column of a Parquet file, a few rows at a time."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.formats import GZIP_ERRORS
from fla_layers.cli.data.records import RecordError

BUFFER_BYTES = 2**20
MAX_BATCH_ROWS = 256


def parquet_texts(content: BufferedIOBase, file: Path, wanted: str | None) -> Iterator[str]:
    import pyarrow

    row = 0
    try:
        with ExitStack() as stack:
            source: Any = content
            if isinstance(content, gzip.GzipFile):  # Parquet is read from its end, and gzip only from its start
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, source)
            table = open_table(source)
            column = records.choose_column(table.schema_arrow.names, wanted)
            row = 1
            for value in column_values(table, column):
                yield records.checked_text(value, column)
                row += 1
    except (RecordError, UnicodeDecodeError) as error:
        raise CommandError(f"{file}, row {row}: {error}" if row else f"{file}: {error}") from None
    except (pyarrow.ArrowException, OSError, *GZIP_ERRORS) as error:
        place = f"{file}, row {row} or soon after" if row else file
        raise CommandError(f"{place}: cannot be read as Parquet ({error})") from None


def open_table(source: BufferedIOBase) -> Any:
    import pyarrow.parquet

    # By default a whole row group is loaded, and that may be the whole file.
    return pyarrow.parquet.ParquetFile(
        source, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def column_values(table: Any, column: str) -> Iterator[object]:
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(MAX_BATCH_ROWS, 1 + BUFFER_BYTES * group.num_rows // max(group.total_byte_size, 1))
        for batch in table.iter_batches(rows, row_groups=[index], columns=[column], use_threads=False):
            # One by one, so that bytes that are not UTF-8 are blamed on their own row.
            for value in batch.column(column):
                yield value.as_py()
