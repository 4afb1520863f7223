"""Read the text column of a Parquet file, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from fla_layers.cli.data import records
from fla_layers.cli.data.formats import compression_of, require, unpacked

BUFFER_BYTES = 2**20
MAX_BATCH_ROWS = 256


def parquet_texts(
    name: str, open_file: Callable[[], BinaryIO], wanted: str, filters: Any = None, cast_to_text: bool = False
) -> Iterator[str]:
    require("pyarrow", f"reading {name}")
    from pyarrow import parquet

    row = 1
    with records.faults_at(lambda: f"{name}, row {row}"), open_file() as stored, ExitStack() as stack:
        # pandas' a.parquet.gz is a plain file with gzip inside.
        if compression_of(name) and stored.read(4) != b"PAR1":
            stored.seek(0)
            content, stored = unpacked(stored, name), stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content, stored)  # Parquet is read from its end
        # By default a whole row group is loaded, by threads that abort the process if it exits before they are done.
        table = parquet.ParquetFile(stored, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        column = records.choose_column(table.schema_arrow.names, wanted)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            rows = min(MAX_BATCH_ROWS, 1 + BUFFER_BYTES * group.num_rows // max(group.total_byte_size, 1))
            for batch in table.iter_batches(rows, [index], None if filters else [column], use_threads=False):
                values = (batch.filter(parquet.filters_to_expression(filters)) if filters else batch)[column]
                for value in values.cast("large_string") if cast_to_text else values:
                    yield records.checked_text(value.as_py(), column)
                    row += 1
