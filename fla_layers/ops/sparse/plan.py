"""The sparse ops, on arguments that the public functions or the layers have checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention import MAX_LENGTH, Results
from fla_layers.ops.attention.pytorch import sink_gradient
from fla_layers.ops.merge import merge_state_in_place
from fla_layers.ops.sparse import pytorch
from fla_layers.ops.sparse.pattern import FAR, Part, Spans, narrow_pieces, piece_elements
from fla_layers.ops.sparse.pytorch import step
from fla_layers.ops.sparse.records import (
    Attention,
    AttentionBackward,
    Indexing,
    IndexingBackward,
    Pooling,
    PoolingBackward,
    QueryGradients,
    RingPooling,
    Rotating,
    Rows,
    Scoring,
    Writing,
)
from fla_layers.runtime.backend import Backend, accumulator_dtype, backend_module
from fla_layers.runtime.export import unguarded
from fla_layers.runtime.op import define_op, plan_stage
from fla_layers.runtime.records import tensors_of


def attend(q: Tensor, parts: list[Part], sink: Tensor | None, scale: float, backend: Backend) -> tuple[Tensor, Tensor]:
    """The output and the lse. The parts' states are merged, and the backward pass needs only the merged one."""
    sink = None if sink is None else sink.to(accumulator_dtype(q.dtype))
    return _attention(Attention(q, parts, sink, scale, backend))


def compress(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, streams: int, backend: str
) -> Tensor:
    """From [B, T, streams * D] to [B, T // m, D]. Packed sequence n has its first entry at `cu_seqlens[n] // m`."""
    bias, count = bias.to(accumulator_dtype(values.dtype)), unguarded(values.shape[1] // bias.shape[0])
    return _compress(Pooling(values, logits, bias, cu_seqlens, count, streams, backend))[0].to(values.dtype)


def select_entries(q: Tensor, weights: Tensor, part: Part, k: int, backend: str, is_step: bool = False) -> Tensor:
    """[B, T, 1, k]: the visible keys with the best lightning scores.

    `is_step` says that each row has one query, at its `leads`, and that the order within a list does not matter.
    """
    scoring = Scoring("relu", q.detach(), weights.detach(), Part(part.k.detach(), None, part.pattern), 1.0)
    return (_select_for_step if is_step else _select_entries)(Indexing(scoring, backend, k))


def select_blocks(q: Tensor, part: Part, size: int, k: int, backend: str, is_step: bool = False) -> Tensor:
    """[B, T, heads, k]: a query's own block, then the earlier ones with the highest peaks."""
    scoring = Scoring("linear", q.detach(), None, Part(part.k.detach(), None, part.pattern), 1.0)
    return (_select_for_step if is_step else _select_blocks)(Indexing(scoring, backend, k, size))


def with_placing(bind: Callable[[Any], Callable[[Any], Any]], inputs: tuple) -> Callable[[Any], Any]:
    """The plan of an op whose first tensor holds the queries. What `bind` returns gets `Part.placed` inputs."""
    run = bind(inputs)
    if all(x.is_contiguous() and (x.is_floating_point() or not x.is_cpu) for x in tensors_of(inputs)):
        return run
    return lambda inputs: run(_placed(inputs, tensors_of(inputs)[0]))


def _placed(x: Any, q: Tensor) -> Any:
    if isinstance(x, Part):
        return x.placed(q)
    if isinstance(x, tuple | list):
        return getattr(x, "_make", list)([_placed(item, q) for item in x])
    return x.contiguous() if isinstance(x, Tensor) else x


def path_for(backend: str, q: Tensor, part: Part, *others: Tensor) -> Any:
    """The limit is checked in plans, since under a tracer it would constrain a dynamic length."""
    if (longest := max(q.shape[1], part.k.shape[1], part.pattern.slots)) > MAX_LENGTH:
        raise ValueError(f"got {longest} tokens in a row or a list, expected at most {MAX_LENGTH}")
    return backend_module(__package__, backend, q, *part.tensors, *others)


def _bind_attention(inputs: Attention) -> Callable[[Attention], tuple[Tensor, Tensor]]:
    q, parts, _, scale, backend = inputs
    stages = {}
    for index, part in enumerate(parts):
        path = path_for(backend, q, part)
        if index == 0 or all(x.numel() for x in part.tensors):
            stages[index] = pytorch.attend if path is pytorch else path.bind_attend(q, part, scale)
    first = stages.pop(0)

    def run(inputs: Attention) -> tuple[Tensor, Tensor]:
        output, lse = first(inputs.q, inputs.parts[0], inputs.sink, scale)
        for index, stage in stages.items():
            merge_state_in_place(output, lse, *stage(inputs.q, inputs.parts[index], None, scale), backend=backend)
        return output, lse

    return run


def _bind_attention_backward(task: AttentionBackward) -> Callable[[AttentionBackward], tuple[Tensor, ...]]:
    q, parts, _, scale, backend = task.inputs
    stages = []
    for index, part in enumerate(parts):
        path = path_for(backend, q, part)
        if index and not all(x.numel() for x in part.tensors):
            stages.append(lambda _, part, *__: [torch.zeros_like(x) for x in part.keys_and_values])
        else:
            stages.append(pytorch.attend_backward if path is pytorch else path.bind_attend_backward(q, part, index > 0))

    def run(task: AttentionBackward) -> tuple[Tensor, ...]:
        (q, parts, *_), results = task
        into, d_keys = QueryGradients(q.new_empty(q.shape), results.lse.new_empty(q.shape[:3])), []
        for index, (stage, part) in enumerate(zip(stages, parts, strict=True)):
            d_keys += stage(q, part, results, scale, into, index > 0)
        return *into, *[x.to(q.dtype) for x in d_keys]

    return run


def _fake_attention(inputs: Attention) -> tuple[Tensor, Tensor]:
    q, size = inputs.q, inputs.parts[0].values.shape[3]
    return q.new_empty(*q.shape[:3], size), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


def _fake_attention_backward(task: AttentionBackward) -> tuple[Tensor, ...]:
    """The gradient of q, the rows' baselines, and the gradients of each part's k and v."""
    keys = [x for part in task.inputs.parts for x in part.keys_and_values]
    return tuple([x.new_empty(x.shape) for x in (task.inputs.q, task.results.lse, *keys)])


def _attention_gradients(saved: tuple[Any, ...], d_output: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    inputs, output, lse = saved
    results = Results(output, lse, torch.zeros_like(output) if d_output is None else d_output, d_lse)
    dq, baselines, *d_keys = _attention_backward(AttentionBackward(inputs, results))
    d_parts = [[d_keys.pop(0) for _ in part.keys_and_values] for part in inputs.parts]
    if inputs.sink is None:
        return dq, d_parts
    return dq, d_parts, sink_gradient(inputs.sink, lse.masked_fill(lse == -torch.inf, 0), baselines)


def _plan_pooling(stage: str, task: Any) -> Callable[[Any], Any]:
    inputs = task if isinstance(task, Pooling) else task.inputs
    return plan_stage(backend_module(__package__, inputs.backend, inputs.values[:, : inputs.length]), stage, task)


def _fake_pooling(inputs: Pooling) -> tuple[Tensor, Tensor]:
    return inputs.bias.new_empty(inputs.shape), inputs.bias.new_empty(inputs.shape)


def _fake_pooling_backward(task: PoolingBackward) -> tuple[Tensor, Tensor, Tensor]:
    return tuple([x.new_empty(x.shape) for x in task.inputs[:3]])  # type: ignore[return-value]


def _scores(path: Any, inputs: Indexing) -> Tensor:
    return path.head_sums(_of_all_keys(inputs.scoring), -torch.inf).detach()


def _scores_backward(path: Any, task: IndexingBackward) -> tuple[Tensor, Tensor, Tensor]:
    dq, d_weights, dk = _new_score_gradients(task)
    path.head_sums_backward(_of_all_keys(task.scoring), task.d_scores, QueryGradients(dq, d_weights), dk)
    return dq, d_weights, dk


def _of_all_keys(scoring: Scoring) -> Scoring:
    """The result's width must follow from shapes alone."""
    return scoring._replace(part=scoring.part._replace(pattern=scoring.part.pattern._replace(most_keys=FAR)))


def new_gradients(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of an indexer's queries, weights and keys, for `head_sums_backward` to write to."""
    dtype = accumulator_dtype(q.dtype)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=dtype), k.new_zeros(k.shape, dtype=dtype)


def _new_score_gradients(task: IndexingBackward) -> tuple[Tensor, Tensor, Tensor]:
    return new_gradients(task.scoring.q, task.scoring.part.k)


def _fake_scores(inputs: Indexing) -> Tensor:
    """[B, T, kv_heads, keys], with -inf for the hidden keys."""
    q, k = inputs.scoring.q, inputs.scoring.part.k
    return q.new_empty(*q.shape[:2], k.shape[2], k.shape[1], dtype=accumulator_dtype(q.dtype))


def _score_gradients(inputs: Any, d_scores: Tensor) -> list[tuple[Any, ...]]:
    dq, d_weights, dk = _index_scores_backward(IndexingBackward(inputs.scoring, inputs.backend, d_scores))
    return [(None, dq, d_weights.to(inputs.scoring.factors.dtype), [dk.to(dq.dtype)])]


def _best_entries(path: Any, inputs: Indexing) -> Tensor:
    scoring, k = inputs.scoring, inputs.top_k
    chosen, counts = _new_lists(inputs), Spans.of(scoring.q, scoring.part).end
    for piece in narrow_pieces(scoring.q, scoring.part, max(scoring.part.width, 4 * k)):
        scores = path.head_sums(scoring.narrow(piece), None).flatten(0, 2)
        piece.of(chosen).flatten(0, 2).copy_(path.top_k(scores, counts[piece.start : piece.stop], k))
    return chosen


def _best_blocks(path: Any, inputs: Indexing) -> Tensor:
    scoring, _, k, size = inputs
    q, part, chosen = scoring.q, scoring.part, _new_lists(inputs).fill_(-1)
    local = ((Spans.of(q, part).end - 1) // size).view(*q.shape[:2], 1).expand(q.shape[:3]).contiguous()
    chosen[..., 0] = local
    if k > 1 and part.width > size:
        for piece in narrow_pieces(q, part, q.shape[2] * max(part.width // size, 4 * k)):
            if (own := scoring.narrow(piece)).part.width > size:
                peaks = path.block_peaks(own.q, own.part, size).flatten(0, 2)
                piece.of(chosen).flatten(0, 2)[:, 1:] = path.top_k(peaks, piece.of(local).flatten(), k - 1)
    return chosen


def _best_for_step(path: Any, inputs: Indexing) -> Tensor:
    """Two launches, where finding the spans and sorting the lists take thirty."""
    scoring, _, k, size = inputs
    q, part, of_entries = scoring.q, scoring.part, scoring.kind == "relu"
    has_choice = of_entries or (k > 1 and part.width > size)
    if path is pytorch or not has_choice or q.shape[:3].numel() * part.width > piece_elements(q.device):
        return (_best_entries if of_entries else _best_blocks)(path, inputs)
    if of_entries:
        return path.step_lists(path.head_sums(scoring, None), part.pattern.leads, k, part.pattern.band.rate, False)
    return path.step_lists(path.block_peaks(q, part, size), part.pattern.leads, k, size, True)


def _plan_step(stage: str, inputs: Writing | RingPooling) -> Callable[[Any], Any] | None:
    path = backend_module(__package__, inputs.backend, tensors_of(inputs)[0])
    return None if path is pytorch else plan_stage(path, stage, inputs)


def _plan_rotation(inputs: Rotating) -> Callable[[Rotating], Tensor]:
    """Only for the kernels: without them, the layers' own rotary tables serve."""
    return plan_stage(backend_module(__package__, "triton", inputs.x), "rotate_heads", inputs)


def _new_lists(inputs: Indexing) -> Tensor:
    """The lightning indexer sums over its heads, and in MiniMax's each has a list of its own."""
    kind, q = inputs.scoring[:2]
    return q.new_empty(*q.shape[:2], 1 if kind == "relu" else q.shape[2], inputs.top_k, dtype=torch.int32)


def _plan_top_k(rows: Rows) -> Callable[[Rows], Tensor]:
    path = backend_module(__package__, rows.backend, rows.values)
    return lambda rows: path.top_k(rows.values.contiguous(), rows.ends.contiguous(), rows.size).contiguous()


def _plan_rows(stage: str, rows: Rows) -> Callable[[Rows], Any]:
    return plan_stage(backend_module(__package__, rows.backend, rows.values), stage, rows)


def _fake_top_k(rows: Rows) -> Tensor:
    return rows.values.new_empty(rows.values.shape[0], rows.size, dtype=torch.int32)


def _fake_argmax(rows: Rows) -> Tensor:
    """The best column of each block, or -1."""
    return rows.values.new_empty(rows.values.shape[0], rows.length, dtype=torch.int64)


def _fake_positions(rows: Rows) -> tuple[Tensor, Tensor]:
    """The blocks' positions, clamped into `length`, and whether each comes before its row's end."""
    shape = rows.values.shape[0], rows.values.shape[1] * rows.size
    return rows.values.new_empty(shape, dtype=torch.int32), rows.values.new_empty(shape, dtype=torch.bool)


def _define_indexing(name: str, compute: Callable[[Any, Any], Any], **rules: Any) -> Callable[[Any], Any]:
    """`compute` takes the backend's module, and placed inputs that have a `scoring`."""

    def bind(inputs: Indexing) -> Callable[[Any], Any]:
        return partial(compute, path_for(inputs.backend, inputs.scoring.q, inputs.scoring.part))

    return define_op(name, plan=partial(with_placing, bind), **rules)


_attention = define_op(
    "sparse_attention", plan=partial(with_placing, _bind_attention), fake=_fake_attention,
    save=lambda inputs, results: (inputs, *results), backward=_attention_gradients,
)  # fmt: skip
_attention_backward = define_op(
    "sparse_attention_backward", plan=partial(with_placing, _bind_attention_backward), fake=_fake_attention_backward
)
_compress_backward = define_op(
    "compress_backward", plan=partial(_plan_pooling, "compress_backward"), fake=_fake_pooling_backward
)
_compress = define_op(
    "compress", plan=partial(_plan_pooling, "compress"), fake=_fake_pooling,
    save=lambda inputs, results: (inputs, *results),
    backward=lambda saved, d_pooled, _: _compress_backward(PoolingBackward(saved[0], d_pooled, *saved[1:])),
)  # fmt: skip
index_scores = _define_indexing("index_scores", _scores, fake=_fake_scores, backward=_score_gradients)
_index_scores_backward = _define_indexing("index_scores_backward", _scores_backward, fake=_new_score_gradients)
_select_entries = _define_indexing("select_entries", _best_entries, fake=_new_lists)
_select_blocks = _define_indexing("select_blocks", _best_blocks, fake=_new_lists)
_select_for_step = _define_indexing("select_for_step", _best_for_step, fake=_new_lists)
write_items = define_op("write_items", plan=partial(_plan_step, "write_items"), expression=step.write_items)
pool_ring = define_op("pool_ring", plan=partial(_plan_step, "pool_ring"), expression=step.pool_ring)
rotate_heads = define_op("rotate_heads", plan=_plan_rotation)
top_k = define_op("top_k", plan=_plan_top_k, fake=_fake_top_k)
block_argmax = define_op("block_argmax", plan=partial(_plan_rows, "block_argmax"), fake=_fake_argmax)
block_positions = define_op("block_positions", plan=partial(_plan_rows, "block_positions"), fake=_fake_positions)
