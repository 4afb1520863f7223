"""--compile: each block goes through `torch.compile`, and alike blocks share the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.training.parallel import blocks_of

# Each kind of block has a graph with packed documents and one without, and LoRA's first block has its own.
MOST_GRAPHS = 256


def compile_blocks(model: Any) -> None:
    """The whole model would take minutes where a block takes seconds, and its loss is fused already."""
    if not (blocks := blocks_of(model)):
        raise CommandError(f"--compile needs a model that names its blocks, which {type(model).__name__} does not")
    report("The first steps compile the blocks, which may take a few minutes")
    for block in blocks:
        block.compile()
    model.register_forward_pre_hook(_let_documents_vary, with_kwargs=True)


def _let_documents_vary(model: Any, args: tuple, inputs: dict[str, Any]) -> None:
    """Otherwise the first batch gets a graph of its own, and a resumed run's first batch is another."""
    if "cu_seqlens" in inputs:
        torch._dynamo.maybe_mark_dynamic(inputs["cu_seqlens"], 0)


@contextmanager
def compiler_set_up() -> Iterator[None]:
    try:
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            yield
    except TorchDynamoException as error:
        cause = str(error).strip().partition("\n\n")[0]  # the rest is advice for torch's developers
        raise CommandError(f"--compile failed: {cause}; pass --no-compile") from error
