import numpy as np
import pytest
from matplotlib.figure import Figure

from fla_layers.cli.main import main
from tests.cli.support import QUICK, TEXT


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "text.txt"
    file.write_text(TEXT, encoding="utf-8")
    return file


@pytest.fixture(scope="session")
def trained(tmp_path_factory, text_file):
    """A model that knows TEXT by heart. Tests must not change the folder."""
    folder = tmp_path_factory.mktemp("trained")
    flags = ["--max-steps", "60", "--learning-rate", "3e-3", "--logging-steps", "25", "--precision", "float32"]
    assert main(["train", "--data", str(text_file), "--output-dir", str(folder), *QUICK, *flags]) == 0
    return folder


@pytest.fixture(scope="session")
def pictures():
    return {}


@pytest.fixture(autouse=True)
def each_kind_of_picture_drawn_once(monkeypatch, pictures):
    """Drawing the losses takes longer than a few steps of training. The session's fixtures draw their own."""
    save = Figure.savefig

    def save_or_copy(figure, file, **options):
        curves = [line.get_ydata() for axes in figure.axes for line in axes.lines]
        kind = tuple((min(len(curve), 2), np.isfinite(curve).all()) for curve in curves)
        if kind in pictures:
            file.write_bytes(pictures[kind])
        else:
            save(figure, file, **options)
            pictures[kind] = file.read_bytes()

    monkeypatch.setattr(Figure, "savefig", save_or_copy)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its error line."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) in (1, 2)
        out, err = capsys.readouterr()
        assert out == ""
        line = err.splitlines()[-1]
        assert line.startswith("fla-layers: error: ")
        return line

    return run
