"""From a corpus of any kind to its token file."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from fla_layers.cli.data.corpus import Corpus
from fla_layers.cli.data.examples import Labeller
from fla_layers.cli.data.round_trip import SAMPLING_INTERVAL, RoundTrip
from fla_layers.cli.data.token_file import TokenFile, add_index, completed, write_record_file, write_token_file
from fla_layers.cli.data.tokenizing import tokenize


def write_tokens(
    path: Path,
    corpus: Corpus,
    tokenizer: PreTrainedTokenizerBase,
    *,
    vocab_size: int,
    length: int,
    packs: bool = True,
    limit: int | None = None,
) -> TokenFile:
    """Reads, checks and tokenizes the corpus for sequences of `length`.

    Without `packs`, no sequence holds more than one document or record. Reading stops at `limit` ids, or at the end of
    the record that has them, so a file's `count` as the limit gives that file again.
    """
    pieces, records = corpus.read("Tokenizing")
    if records:
        labeller = Labeller(tokenizer, vocab_size, length, "--sequence-length")
        file = write_record_file(path, labeller.label(records), vocab_size, limit)
        labeller.check()
        return completed(add_index(file, length, packs))
    round_trip = RoundTrip(tokenizer)
    file = write_token_file(
        path, tokenize(round_trip.measuring(pieces, SAMPLING_INTERVAL), tokenizer), vocab_size, limit
    )
    round_trip.check_suits("the data")
    return completed(file if packs else add_index(file, length, packs))
