"""Convert a Llama-style model into a hybrid, and distil the source into its recurrent mixers.

First each new mixer learns to give the output of the attention that it replaces. Then, at several times the cost for
a token, they learn together to give the source's predictions. No other weight changes.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from fla_layers import RecurrentMixer, convert_model
from fla_layers.cli import flags

MIXERS = ["cascade", "cascade", "gated_delta", "gated_delta"]  # the first two blocks are the hardest to replace
HELD_OUT = 32  # windows at the end of the text, and at most a tenth of it
REPORTS = 10


class Distillation(nn.Module):
    """The loss is the KL divergence of the student's predictions from the teacher's."""

    relative_rate = 0.005

    def __init__(self, teacher: Any, student: Any) -> None:
        super().__init__()
        self.teacher, self.student = teacher, student

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        target, predicted = (
            model(input_ids, use_cache=False).logits.flatten(0, 1).log_softmax(-1, dtype=torch.float32)
            for model in (self.teacher, self.student)
        )
        return {"loss": F.kl_div(predicted, target, reduction="batchmean", log_target=True)}


class Alignment(Distillation):
    """The loss is each mixer's relative squared error on the teacher's input, so no gradient crosses a block."""

    relative_rate = 0.05

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        hidden, errors = self.teacher.model.embeddings(input_ids), []
        for block, students_block in zip(self.teacher.model.layers, self.student.model.layers, strict=True):
            x = block.attn_norm(hidden)
            target = block.attn(x).float()
            if isinstance(students_block.attn, RecurrentMixer):
                errors.append(F.mse_loss(students_block.attn(x).float(), target) / target.square().mean())
            hidden = hidden + target
            hidden = hidden + block.mlp(block.mlp_norm(hidden))
        return {"loss": torch.stack(errors).mean()}


def train(stage: Distillation, windows: Tensor, steps: int, options: argparse.Namespace) -> None:
    # Adam's steps have the size of the learning rate, and the size of weights differs from model to model.
    sizes = [block.attn.o_proj.weight.std().item() for block in stage.teacher.model.layers]
    arguments = TrainingArguments(
        str(options.output),
        max_steps=steps,
        learning_rate=stage.relative_rate * sum(sizes) / len(sizes),
        warmup_steps=steps // 20,
        per_device_train_batch_size=options.batch_size,
        bf16=options.bf16,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=max(steps // REPORTS, 1),
        save_strategy="no",
        report_to=[],
        seed=options.seed,
    )
    shuffled: Any = [{"input_ids": window} for window in windows[torch.randperm(len(windows))]]
    Trainer(stage, arguments, train_dataset=shuffled).train()


@torch.no_grad()
def held_out_loss(model: Any, windows: Tensor) -> float:
    rows = windows[:, None].to(model.device)
    return sum(model.eval()(row, labels=row, use_cache=False).loss.item() for row in rows) / len(rows)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=flags.path, help="a UTF-8 file, whose end is held out")
    parser.add_argument("output", type=flags.path, help="the folder to save the hybrid in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the source: a name or a folder")
    parser.add_argument("--mixers", nargs="+", default=MIXERS, metavar="NAME", help="they repeat to the depth")
    parser.add_argument("--align-steps", type=flags.count, default=400, help="batches for each mixer by itself")
    parser.add_argument("--distil-steps", type=flags.count, default=200, help="batches for the whole model")
    parser.add_argument("--batch-size", type=flags.count, default=1, help="windows in a batch")
    parser.add_argument("--length", type=flags.count, default=256, help="tokens in a window")
    parser.add_argument("--bf16", action="store_true", help="train under autocast: faster on GPUs and recent CPUs")
    parser.add_argument("--seed", type=flags.seed, default=0, help="of all that is random")
    return parser


def main(arguments: list[str]) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} is no file")
    if options.output.is_file() or any(options.output.glob("*")):
        parser.error(f"{options.output} is in use, expected a new or empty folder")
    if options.length < 2:
        parser.error("--length is 1, expected at least 2: a token to read and one to predict")

    set_seed(options.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    try:
        ids = torch.tensor(tokenizer.encode(options.text.read_text("utf-8-sig"), verbose=False))
    except UnicodeDecodeError as error:
        parser.error(f"{options.text} is not UTF-8: {error}")
    if len(ids) < 10 * options.length:
        parser.error(f"{options.text} has {len(ids)} tokens, expected at least 10 windows of --length {options.length}")
    windows = ids.unfold(0, options.length, options.length)
    windows, held_out = windows.tensor_split([-min(HELD_OUT, len(windows) // 10)])

    # Small updates would be rounded away in bfloat16 weights.
    source: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    try:
        student = convert_model(source.to("cuda" if torch.cuda.is_available() else "cpu"), options.mixers)
    except ValueError as error:
        parser.error(str(error))
    if not (mixers := [module for module in student.modules() if isinstance(module, RecurrentMixer)]):
        parser.error(f"--mixers is {' '.join(options.mixers)}, expected a recurrent one: there is nothing to train")
    student.requires_grad_(False)
    for mixer in mixers:
        mixer.requires_grad_()
    print(f"{len(mixers)} of {len(student.model.layers)} blocks are recurrent.")

    losses = {"source": held_out_loss(source, held_out), "converted": held_out_loss(student, held_out)}
    teacher = convert_model(source).requires_grad_(False)  # the source's logits, from blocks like the student's
    del source
    train(Alignment(teacher, student), windows, options.align_steps, options)
    losses["aligned"] = held_out_loss(student, held_out)
    train(Distillation(teacher, student), windows, options.distil_steps, options)
    losses["distilled"] = held_out_loss(student, held_out)

    student.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    print(f"\nThe model is in {options.output}. Loss on {held_out.numel():,} held-out tokens:")
    print("\n".join(f"{name:>10} {loss:.3f}" for name, loss in losses.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
