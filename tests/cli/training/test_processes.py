"""One process, and two under torchrun, against the float64 oracle."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.modules.module import register_module_forward_pre_hook

from fla_layers import GatedLinearAttention
from tests.cli.support import CHECKOUT, losses, offline_environment, python_command, read_log
from tests.cli.training.support import (
    DOCUMENTS,
    LENGTH,
    ROUNDING,
    assert_same_run,
    command,
    forked_run,
    launch_forked,
    saved_steps,
    stopped_run,
    train,
)
from tests.helpers import assert_close
from tests.models.oracle import document_logits

END = 256
LAYERS = [{"use_short_conv": True}, {}]
# 16 places for the file's 13 windows, one of them short: the batches differ in their numbers of tokens.
ONE_JOINT_STEP = ["--max-steps", 1, "--batch-size", 4]


def torchrun(folder, *flags, succeeds=True, processes=2, on_cpu=True):
    line = python_command(*command(folder, *flags, processes=processes))
    environment = offline_environment(**{"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    with subprocess.Popen(line, cwd=CHECKOUT, env=environment, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            _, err = process.communicate(timeout=300)
        finally:
            process.terminate()
    assert (process.returncode == 0) == succeeds, err
    return err


def oracle_loss(weights, held_out):
    """Cuts the documents where the windows end, and runs each piece alone."""
    stream = [END, *(token for text in DOCUMENTS for token in [*text.encode(), END])]
    split = len(stream) - 1 - (len(stream) - 1) // 20
    places = range(split, len(stream) - 1) if held_out else range(split)
    pieces = []
    for place in places:
        if stream[place] == END or (place - places[0]) % LENGTH == 0:
            pieces.append([])
        pieces[-1].append(stream[place])
    logits = torch.cat([document_logits(weights, torch.tensor(piece), LAYERS) for piece in pieces])
    return cross_entropy(logits, torch.tensor([stream[place + 1] for place in places]))


def float64_weights(folder):
    return {name: tensor.double().requires_grad_() for name, tensor in load_file(folder / "model.safetensors").items()}


def assert_step_matches_the_oracle(folder, start):
    weights, logged = float64_weights(start[start.index("--model") + 1]), read_log(folder)["history"][0]
    loss = oracle_loss(weights, held_out=False)
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), rel=ROUNDING)
    # After one step, Adam's mean is a tenth of the clipped gradient.
    state = load_file(folder / "checkpoints/step-1/optimizer.safetensors")
    for name, weight in weights.items():
        assert_close(state[f"{name}.exp_avg"] * 10 * max(logged["grad_norm"], 1), weight.grad, ROUNDING, name)
    held_out_loss = oracle_loss(float64_weights(folder), held_out=True)
    assert read_log(folder)["held_out_loss"] == pytest.approx(held_out_loss.item(), rel=ROUNDING)


@pytest.mark.parametrize("flags", [[], ["--gradient-checkpointing"]], ids=["plain", "recomputed"])
def test_one_process_has_the_gradients_of_separate_documents(tmp_path, start, flags):
    runs = []
    with register_module_forward_pre_hook(lambda module, _: runs.append((type(module), module.training))):
        assert train(tmp_path, *start, *ONE_JOINT_STEP, "--gradient-accumulation", 4, *flags) == 0
    assert runs.count((GatedLinearAttention, True)) == (8 if flags else 4)
    assert_step_matches_the_oracle(tmp_path, start)


@pytest.mark.parametrize("flags", [[], ["--fsdp", "--gradient-checkpointing"]], ids=["ddp", "fsdp"])
@pytest.mark.slow_if(lambda flags: "--fsdp" in flags)  # FSDP2 stays with slices, and in a resumed run
def test_two_processes_have_the_gradients_of_the_joint_batch(tmp_path, start, flags):
    err = forked_run(tmp_path, *start, *ONE_JOINT_STEP, "--gradient-accumulation", 2, *flags)
    assert err.count(f"{'FSDP2' if flags else 'DDP'} over 2 processes") == 1
    assert_step_matches_the_oracle(tmp_path, start)


@pytest.mark.parametrize(
    ("processes", "flags"),
    [(2, ["--gradient-accumulation", 4]), (4, ["--gradient-accumulation", 2, "--fsdp", "--gradient-checkpointing"])],
    ids=["alone", "with data parallelism"],
)
@pytest.mark.slow_if(lambda processes: processes == 2)  # the next test has slices without data parallelism
def test_slices_of_the_batch_have_its_gradients(tmp_path, start, processes, flags):
    err = forked_run(tmp_path, *start, *ONE_JOINT_STEP, "--context-parallel", 2, *flags, processes=processes)
    assert f"over {processes} processes, each batch in 2 slices" in err
    assert_step_matches_the_oracle(tmp_path, start)


def test_three_slices_resume_the_run_of_one_process_and_one_process_theirs(tmp_path, start, unbroken):
    flags = ["--resume", "--context-parallel", 3, "--batch-size", 1, "--gradient-accumulation", 4, "--save-steps", 6]
    forked_run(stopped_run(tmp_path, *start), *flags, processes=3)
    assert_same_run(tmp_path, unbroken, exact=False)
    (tmp_path / "checkpoints/step-8").rename(tmp_path / "set-aside")
    assert train(tmp_path, "--resume", "--overwrite") == 0
    assert_same_run(tmp_path, unbroken, exact=False)


def test_slices_need_as_many_processes(tmp_path, capsys):
    assert train(tmp_path, "--context-parallel", 2) == 2
    assert "--context-parallel 2 needs a multiple of 2 processes, not 1: torchrun" in capsys.readouterr().err


def test_two_shards_resume_the_run_of_one_process_and_one_process_theirs(tmp_path, start, unbroken):
    stopped_run(tmp_path, *start)
    forked_run(tmp_path, "--resume", "--fsdp", "--batch-size", 2, "--save-steps", 6)
    assert_same_run(tmp_path, unbroken, exact=False)
    (tmp_path / "checkpoints/step-8").rename(tmp_path / "set-aside")
    assert train(tmp_path, "--resume", "--overwrite", "--batch-size", 4) == 0
    assert_same_run(tmp_path, unbroken, exact=False)


def test_sigterm_to_one_process_saves_for_all(tmp_path, start):
    flags = ["--max-steps", 9000, "--save-steps", 9000, "--eval-steps", 2, "--fsdp"]
    with launch_forked(tmp_path, *start, *flags) as process:
        process.wait_for("step 3/9000")
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGTERM)
        err = process.wait().stderr
    (name,) = saved_steps(tmp_path)
    assert f"stopped and saved at step {len(losses(tmp_path / 'checkpoints' / name))}; go on with --resume" in err


def test_a_broken_record_stops_all_processes_and_leaves_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": cut\n')
    err = torchrun(tmp_path / "out", "--data", tmp_path / "a.jsonl", succeeds=False)
    assert f"fla-layers: error: {tmp_path / 'a.jsonl'}, line 2" in err
    assert "fla_layers/cli" not in err  # the only traceback is torchrun's own
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["--fsdp", "--no-fsdp"])
def test_torchrun_on_a_gpu_trains_and_resumes(tmp_path, start, unbroken, flag):
    torchrun(tmp_path / "joint", *start, *ONE_JOINT_STEP, "--gradient-accumulation", 4, flag, processes=1, on_cpu=False)
    assert read_log(tmp_path / "joint")["settings"]["backend"] == "triton"
    assert_step_matches_the_oracle(tmp_path / "joint", start)
    torchrun(stopped_run(tmp_path / "run", *start), "--resume", flag, processes=1, on_cpu=False)
    assert_same_run(tmp_path / "run", unbroken, exact=False)


@pytest.mark.gpu
def test_more_processes_than_gpus_are_refused(tmp_path):
    err = torchrun(tmp_path, processes=torch.cuda.device_count() + 1, on_cpu=False, succeeds=False)
    assert "more than this machine's GPUs" in err


@pytest.mark.gpu
def test_two_slices_may_share_a_gpu(tmp_path, start):
    flags = ["--gradient-accumulation", 4, "--context-parallel", 2, "--share-gpus"]
    torchrun(tmp_path, *start, *ONE_JOINT_STEP, *flags, on_cpu=False)
    assert read_log(tmp_path)["settings"]["backend"] == "triton"
    assert_step_matches_the_oracle(tmp_path, start)
