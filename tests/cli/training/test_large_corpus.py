import json
import shutil

from tests.cli.support import CHECKOUT
from tests.forks import run_forked

# The held-out part is kept small only to save time.
PEAK_AFTER_EACH_RUN = """
import resource, sys
from fla_layers.cli.data import windows
from fla_layers.cli.main import main

windows.MAX_HELD_OUT_TOKENS = 100
for data in sys.argv[1:]:
    assert main(["train", "--data", data, "--output-dir", f"{data}.out", "--max-steps", "2", "--batch-size", "2"]) == 0
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def test_peak_memory_does_not_grow_with_the_corpus(tmp_path):
    megabyte = (json.dumps({"text": "word " * 400}) + "\n") * 500
    files = [tmp_path / "small.jsonl", tmp_path / "large.jsonl"]
    for file, megabytes in zip(files, [10, 100], strict=True):
        file.write_text(megabyte * megabytes)
    done = run_forked("-c", PEAK_AFTER_EACH_RUN, *files, cwd=CHECKOUT, CUDA_VISIBLE_DEVICES="")
    shutil.rmtree(tmp_path)
    assert "100,049,900 tokens to train on" in done.stderr
    small, large = map(float, done.stdout.split())
    assert large - small < 40  # MiB; the text alone would take 90 more
