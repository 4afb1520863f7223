import pytest
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fla_layers.cli.training.run import loss_figure
from tests.cli.support import losses, read_log
from tests.cli.training.support import STEPS, stopped_run, train


def test_tensorboard_gets_every_loss_also_after_resuming(tmp_path, start):
    stopped_run(tmp_path, *start, "--report-to", "tensorboard")
    assert train(tmp_path, "--resume") == 0
    runs = [EventAccumulator(str(folder)).Reload() for folder in sorted((tmp_path / "runs").iterdir())]
    events = [event for run in runs for event in run.Scalars("train/loss")]
    assert [event.step for event in events] == list(range(1, STEPS + 1))
    assert [event.value for event in events] == pytest.approx(losses(tmp_path))
    assert runs[-1].Scalars("train/tokens_per_second")[-1].value > 0
    assert runs[-1].Scalars("eval/loss")[-1].value == pytest.approx(read_log(tmp_path)["held_out_loss"])


def test_an_unknown_reporter_is_refused_with_the_installed_ones(tmp_path, start, refusal):
    line = refusal("train", "--output-dir", tmp_path / "out", *start, "--report-to", "tensorbored")
    assert "--report-to tensorbored is none of" in line and "tensorboard" in line
    assert not (tmp_path / "out").exists()


def test_the_picture_shows_the_logged_losses(unbroken):
    log = read_log(unbroken)
    training, held_out = loss_figure(log["history"]).axes[0].lines
    assert training.get_xydata().tolist() == [[step, loss] for step, loss in enumerate(losses(unbroken), 1)]
    assert held_out.get_xydata().tolist() == [[STEPS, log["held_out_loss"]]]
    red, _, blue, _ = imread(unbroken / "training_loss.png").transpose(2, 0, 1)
    assert (blue > red + 0.3).sum() > 500  # the pixels of the training curve
