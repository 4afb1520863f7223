"""A data set on the Hugging Face Hub. `datasets` finds its files, and they are read as local ones are."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data import records
from fla_layers.cli.data.formats import COMPRESSED, FORMATS, REFUSED, ending
from fla_layers.cli.data.readers import Texts, read_file
from fla_layers.cli.model_source import HUB_ID

# For each builder of `datasets`: our format, and the options of a card that its reader takes.
BUILDERS = {
    "text": ("text", set()),
    "json": ("JSON", set()),
    "csv": ("CSV", {"names", "sep", "quoting", "quotechar", "escapechar", "doublequote", "skipinitialspace"}),
    "parquet": ("Parquet", {"filters", "on_bad_files"}),
}
# These choose the files, repeat another option, or have no bearing on the text.
OTHER_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "features", "encoding"}
OTHER_OPTIONS |= {"delimiter", "column_names", "columns", "batch_size", "chunksize", "keep_default_na", "na_filter"}


def is_hub_id(name: str, hub_flags_given: bool) -> bool:
    if not HUB_ID.fullmatch(name) or os.path.lexists(name):
        return False
    # data/train.csv is a mistyped path and not worth a trip to the Hub; so is data/trian if `data` is a folder here.
    path = Path(name)
    named_as_file = ending(path) in FORMATS | REFUSED or re.fullmatch(COMPRESSED, path.suffix)
    return hub_flags_given or not (path.parent.is_dir() or named_as_file)


def sources(name: str, options: argparse.Namespace) -> Iterator[tuple[str, Texts]]:
    """Each file with its texts; or the whole split, if only `datasets` can read the format or obey the card."""
    import datasets
    from datasets.utils.file_utils import xopen

    split, column = options.split or "train", options.text_column
    report(f"Streaming the {split} split of {name} from the Hub, as it is no file or folder here")
    try:
        builder = datasets.load_dataset_builder(name, options.dataset_config)
        card = _card_options(builder, name)
    except Exception as error:  # the libraries underneath share no narrower type
        reason = str(error).partition("Example of usage")[0].strip()  # that example is for Python programs
        if isinstance(error, ValueError) and reason.startswith(("Config name", "BuilderConfig")):
            raise CommandError(f"{name}: {reason}; choose one with --dataset-config") from error
        raise CommandError(f"{name} is no file or folder here, and cannot be loaded from the Hub: {reason}") from error
    if split not in (splits := [str(split) for split in builder.config.data_files]):
        raise CommandError(f"{name} has no split {split!r} among {records.listed(splits)}; choose one with --split")
    urls = builder.config.data_files[split]
    if card is None or any(ending(Path(url)) in REFUSED for url in urls):
        yield name, _library_texts(builder, split, column)
        return

    kind, features = BUILDERS[builder.name][0], builder.info.features or {}
    declared = [features[match] for match in records.matching_columns(list(features), column)]
    if kind in ("JSON", "Parquet") and declared and getattr(declared[0], "dtype", "").endswith("string"):
        card["cast_to_text"] = True
    encoding = getattr(builder.config, "encoding", None)
    encoding = options.encoding if encoding in (None, "utf-8") else encoding
    for url in urls:
        file = re.sub(r"^hf://datasets/|@[0-9a-f]{40}", "", url)
        yield file, read_file(file, partial(xopen, url, "rb"), kind, encoding, column, **card)


def streamed(texts: Texts, name: str, count: Callable[[int], object]) -> Texts:
    number = 1
    try:
        for text, ends_document in texts:
            yield text, ends_document
            count(ends_document)
            number += ends_document
    except CommandError:
        raise
    except records.RecordError as error:
        raise CommandError(f"{name}, row {number}: {error}") from None
    except Exception as error:
        raise CommandError(f"{name}, row {number} or soon after: cannot be read ({error})") from error


def _card_options(builder: Any, name: str) -> dict[str, Any] | None:
    """The options that the card sets; None unless our reader takes them all."""
    from datasets.load import dataset_module_factory

    if builder.name not in BUILDERS:
        return None
    config = builder.config
    defaults = {field.name: field.default for field in dataclasses.fields(config) if field.name not in OTHER_OPTIONS}
    card = {option: value for option, default in defaults.items() if (value := getattr(config, option)) != default}
    if card.get("header", "infer") == (None if "names" in card else 0):
        del card["header"]
    if builder.name == "text":  # `sample_by: line` is the library's default, so only the card itself shows it
        cards = dataset_module_factory(name).builder_configs_parameters.metadata_configs or {}
        if "sample_by" in cards.get(config.name, {}):
            return None
    return card if card.keys() <= BUILDERS[builder.name][1] and len(card.get("sep", ",")) == 1 else None


def _library_texts(builder: Any, split: str, wanted: str | None) -> Texts:
    rows = builder.as_streaming_dataset(split)
    # Where the columns are not declared, the first row tells them.
    columns = rows.column_names or list(next(iter(rows), {}))
    column = records.choose_column(columns, wanted)
    if builder.name == "csv":
        # Or pandas would take surplus fields for an index, NA for a null and 007 for a number.
        if "__index_level_0__" in columns and builder.config.index_col is None:
            raise records.RecordError("more fields than the header has; text that holds the separator needs quotes")
        builder.config.keep_default_na, builder.config.converters = False, {column: str}
    # Selecting spares us the decoding of pictures and sound.
    for row in builder.as_streaming_dataset(split).select_columns([column]):
        yield records.checked_text(row[column], column), True
