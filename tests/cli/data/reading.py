"""Read data as the commands do: from the flags on."""

from fla_layers.cli.data.corpus import PIECE_CHARACTERS, add_data_flags, open_corpus
from fla_layers.cli.flags import Parser

# Text that table readers like to turn into something else.
TEXTS = ["Café, 5 €", 'She said "hi"; then\tleft', "two\n\nlines", "NA", "007", "null", " 🦊 \u2028\x85 ", "a\\n|b"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def corpus(*arguments, **options):
    parser = Parser()
    add_data_flags(parser, required=False)
    return open_corpus(parser.parse_args(["--data", *map(str, arguments)] if arguments else []), **options)


def join(pieces):
    texts, parts = [], []
    for text, ends_document in pieces:
        assert 0 < len(text) <= PIECE_CHARACTERS
        parts.append(text)
        if ends_document:
            texts.append("".join(parts))
            parts.clear()
    assert not parts
    return texts


def documents(*arguments, **options):
    return join(corpus(*arguments, **options).read("Reading").pieces)
