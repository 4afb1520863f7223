import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.docstrings import read_docstrings

MODULE = '''
"""Module."""
raise SystemExit("imported")
"Not a docstring."
class Class:
    """Class.

    Indented.
    """
    async def method(self):
        "Surrogate \\udc80."
if True:
    def function():
        "Shared."
'''


def test_docstrings_are_read_in_order_without_importing_or_repeats(tmp_path):
    sources = {"b/z.py": '"Shared."\ndef f(): "Last."', "a.py": MODULE, "bare.py": "x = 1"}
    sources |= {f"{folder}/x.py": f'"In {folder}."' for folder in ["site-packages", "test", "b/tests"]}
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    (tmp_path / "sitecustomize.py").symlink_to("nowhere")
    assert read_docstrings(tmp_path) == [
        "Module.\n\nClass.\n\nIndented.\n\nSurrogate \\udc80.\n\nShared.\n",
        "Last.\n",
    ]


def test_a_python_without_sources_asks_for_data(tmp_path):
    with pytest.raises(CommandError, match="pass --data"):
        read_docstrings(tmp_path)
