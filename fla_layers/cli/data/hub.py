"""A data set on the Hugging Face Hub. `datasets` finds its files, and they are read as local ones are."""

import argparse
import io
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data import formats
from fla_layers.cli.data.readers import SEPARATORS, Contents, Sources, parquet_records, read_file
from fla_layers.cli.data.records import choose_columns, read_record
from fla_layers.cli.flags import HUB_ID

OBEYED = {"data_files", "data_dir", "default", "description", "version", "features", "encoding", "chunksize"}


def is_hub_id(name: str, hub_flags_given: bool) -> bool:
    if not HUB_ID.fullmatch(name) or os.path.lexists(name):
        return False
    # data/train.csv is a mistyped path and not worth a trip to the Hub; so is data/trian if `data` is a folder here.
    named_as_file = formats.ending(name) in {*formats.FORMATS, *formats.REFUSED} or formats.compression_of(name)
    return hub_flags_given or not (Path(name).parent.is_dir() or named_as_file)


def hub_sources(name: str, options: argparse.Namespace) -> Sources:
    """Each file; or the whole split, if only `datasets` can read the format or obey the card."""
    import datasets
    from datasets.utils.file_utils import xopen

    split, column = options.split or "train", options.text_column
    report(f"Streaming the {split} split of {name} from the Hub, as it is no file or folder here")
    try:
        builder = datasets.load_dataset_builder(name, options.dataset_config)
        cards = datasets.load.dataset_module_factory(name).builder_configs_parameters.metadata_configs or {}
    except Exception as error:  # the libraries underneath share no narrower type
        reason = str(error).partition("Example of usage")[0].strip()  # that example is for Python programs
        advice = "; choose one with --dataset-config" if reason.startswith(("Config name", "BuilderConfig")) else ""
        raise CommandError(f"{name} is not here, and cannot be loaded from the Hub: {reason}{advice}") from error
    if split not in (splits := list(map(str, builder.config.data_files))):
        raise CommandError(f"{name} has no split {split!r} among {splits}; choose one with --split")
    urls, card = builder.config.data_files[split], cards.get(builder.config.name, {})
    obeyed = OBEYED | ({"sep", "delimiter"} if getattr(builder.config, "sep", None) in list(SEPARATORS) else set())
    ours = builder.name == "parquet" or (builder.name in formats.FORMATS.values() and card.keys() <= obeyed)
    if not ours or any(formats.ending(url) in formats.REFUSED for url in urls):
        yield name, _library_records(name, builder, split, column)
        return
    features = builder.info.features or {}
    matches = formats.matching_columns(list(features), "text" if column is None else column)
    cast = any("string" in getattr(features[match], "dtype", "") for match in matches)
    for url in urls:
        file, open_file = re.sub(r"^hf://datasets/|@[0-9a-f]{40}", "", url), partial(xopen, url, "rb")
        if builder.name == "parquet":
            yield file, _parquet_records(file, open_file, builder, column, cast)
        else:
            yield file, read_file(file, open_file, builder.name, card.get("encoding") or options.encoding, column, cast)


def _parquet_records(
    name: str, open_file: Callable[[], BinaryIO], builder: Any, column: str | None, cast: bool
) -> Contents:
    """Never left to `datasets`, whose scan reads ahead in threads that abort the process at exit."""
    import pyarrow

    try:
        for record in parquet_records(name, open_file, column, builder.config.filters, cast):
            yield record, True
    except CommandError as error:
        if builder.config.on_bad_files == "error" or not isinstance(error.__cause__, pyarrow.ArrowInvalid):
            raise
        report(f"Left out, as the data set's card says: {error}")


def _library_records(name: str, builder: Any, split: str, wanted: str | None) -> Contents:
    from fsspec.compression import compr

    compr.setdefault(
        "zstd", lambda stored, **_: io.BufferedReader(formats.unpacked(stored, ".zst"))
    )  # without `zstandard`
    number = 1
    with formats.faults_at(lambda: f"{name}, row {number}"):
        if builder.name == "csv":
            builder.config.features = builder.info.features = None  # they would hide the index below
        rows = builder.as_streaming_dataset(split)
        columns = rows.column_names or list(next(iter(rows), {}))
        chosen = choose_columns(columns, wanted)
        if builder.name == "csv":
            # Or pandas would take surplus fields for an index, NA for a null and 007 for a number.
            if "__index_level_0__" in columns and builder.config.index_col is None:
                raise formats.RecordError("more fields than the header has; text that holds the separator needs quotes")
            builder.config.keep_default_na, builder.config.converters = False, dict.fromkeys(chosen.values(), str)
        # Selecting spares us the decoding of pictures and sound.
        for row in builder.as_streaming_dataset(split).select_columns(list(chosen.values())):
            values = {column: _without_nulls(value) for column, value in row.items()}
            yield read_record(values, chosen, f"{name}, row {number}"), True
            number += 1


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the fields of all."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
