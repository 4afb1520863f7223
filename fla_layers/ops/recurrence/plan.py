"""The ops of a recurrence. Its two forms share the chunked backward pass."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, get_args

from torch import Tensor

from fla_layers.ops.recurrence import portable, pytorch
from fla_layers.ops.recurrence.checks import cast_inputs, check_in_place, check_inputs
from fla_layers.ops.recurrence.records import Backward, Gradients, Inputs, Layouts, Results, token_strides
from fla_layers.runtime.backend import accumulator_dtype, needs_gradient, runs_kernels
from fla_layers.runtime.export import is_exporting
from fla_layers.runtime.op import define_op
from fla_layers.runtime.records import made_contiguous, tensors_of
from fla_layers.runtime.sequences import placed_boundaries

# The output, the state, and room for what any backend prepares: vmap has no fallback for an op that returns a list.
_Chunked = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_RESULT_COUNT = len(get_args(_Chunked))


class Recurrence:
    """Defines the ops `chunk_<name>`, `recurrent_<name>` and their stages.

    Args:
        package: Has `kernels`, with a `bind_x` for each public function x of the PyTorch path but `layouts`.
        layouts: Gives those of what the kernels prepare.
        per_channel: The package takes only a gate for each channel.
        limits: As `check_inputs` takes them.
    """

    def __init__(
        self, name: str, package: str, layouts: Callable[[Inputs], Layouts], per_channel: bool = False, **limits: Any
    ) -> None:
        self.name = name
        self.check: Callable[[Inputs], None] = partial(check_inputs, **limits)
        self.cast = partial(cast_inputs, per_channel=per_channel)
        plan = partial(_plan, package)

        def fake_chunked(inputs: Inputs) -> _Chunked:
            has_kernels = runs_kernels(inputs.backend, inputs.q, inputs.v)
            prepared = (layouts if has_kernels else pytorch.layouts)(inputs) if inputs.keep_prepared else []
            empty = [inputs.q.new_empty(shape, dtype=dtype) for shape, dtype in prepared]
            return _padded((*_fake_recurrent(inputs), *empty))

        def check_overwritten(inputs: Inputs) -> None:
            self.check(inputs)
            check_in_place(inputs)

        form = partial(
            define_op, check=self.check, cast=self.cast, onnx=portable.forward, save=_save, backward=self._gradients
        )
        self._chunked = form(f"chunk_{name}", plan=partial(_plan_chunked, package), fake=fake_chunked, precompile=True)
        self._recurrent = form(
            f"recurrent_{name}", plan=partial(plan, "recurrent", in_place=False), fake=_fake_recurrent
        )
        self._in_place = define_op(
            f"recurrent_{name}_in_place", check=check_overwritten, cast=self.cast,
            plan=partial(_plan_in_place, package), fake=_fake_output, mutates=("initial_state",),
        )  # fmt: skip
        self.backward = define_op(f"{name}_backward", plan=partial(plan, "backward"), fake=_fake_gradients)
        # The two stages of the forward pass, between which ranks exchange their states.
        self.prepare = define_op(f"{name}_prepare", plan=partial(plan, "prepare"))
        self.sweep = define_op(f"{name}_sweep", plan=partial(plan, "sweep"))

    def chunked(self, arguments: tuple, keep_state: bool) -> tuple[Tensor, Tensor | None]:
        """`arguments` are the fields of `Inputs` that have no default, unchecked."""
        # The number of prepared chunks would tie an exported graph to some of the lengths.
        keep_prepared = needs_gradient(*arguments[:6]) and not is_exporting()
        results: Any = self._chunked(Inputs(*arguments, bool(keep_state), keep_prepared))  # type: ignore[call-arg]
        return results[0], results[1] if keep_state else None

    def recurrent(self, arguments: tuple, keep_state: bool, in_place: bool) -> tuple[Tensor, Tensor | None]:
        inputs = Inputs(*arguments, bool(keep_state or in_place))  # type: ignore[call-arg]
        if not isinstance(in_place, bool):
            raise TypeError(f"in_place is {in_place!r}, expected True or False")
        output, state = (self._in_place(inputs), inputs.initial_state) if in_place else self._recurrent(inputs)
        return output, state if keep_state else None

    def _gradients(
        self, saved: tuple[Inputs, list[Tensor]], d_output: Tensor | None, d_state: Tensor | None, *_: None
    ) -> Gradients:
        inputs, prepared = saved
        d_output = inputs.v.new_zeros(inputs.v.shape) if d_output is None else d_output
        return self.backward(Backward(inputs, prepared, d_output, d_state if inputs.keep_state else None))


def _plan(package: str, stage: str, task: Any, **options: bool) -> Callable[[Any], Any]:
    """`task` is `Inputs`, or a record that has them first."""
    inputs = task if isinstance(task, Inputs) else task.inputs
    if runs_kernels(inputs.backend, inputs.q, inputs.v):
        run = getattr(import_module(f"{package}.kernels"), f"bind_{stage}")(task, **options)
    else:
        run = partial(getattr(pytorch, stage), **options)
    copied = [token_strides(x, stage == "recurrent") is None for x in inputs[:3]]
    others = tensors_of(inputs[3:] if task is inputs else (inputs[3:], task[1:]))
    if inputs.cu_seqlens is None and not any(copied) and all(x.is_contiguous() for x in others):
        return run
    return lambda task: run(_readable(task, copied))


def _readable(task: Any, copied: list[bool]) -> Any:
    if not isinstance(task, Inputs):
        return type(task)(_readable(task.inputs, copied), *made_contiguous(task[1:]))
    tokens = [x.contiguous() if copy else x for x, copy in zip(task[:3], copied, strict=True)]
    boundaries = None if task.cu_seqlens is None else placed_boundaries("cu_seqlens", task.cu_seqlens, task.q)
    return Inputs._make([*tokens, *made_contiguous(task[3:6]), boundaries, *task[7:]])


def _plan_chunked(package: str, inputs: Inputs) -> Callable[[Inputs], _Chunked]:
    forward = _plan(package, "forward", inputs)
    return lambda inputs: _padded(forward(inputs))


def _padded(results: Results) -> _Chunked:
    return results + (None,) * (_RESULT_COUNT - len(results))  # type: ignore[return-value]


def _plan_in_place(package: str, inputs: Inputs) -> Callable[[Inputs], Tensor]:
    recurrent = _plan(package, "recurrent", inputs, in_place=True)

    def run(inputs: Any) -> Tensor:
        output, state = recurrent(inputs)
        if state is not inputs.initial_state:
            inputs.initial_state.copy_(state)
        return output

    return run


def _save(inputs: Inputs, results: tuple[Any, ...]) -> tuple[Inputs, list[Tensor]]:
    """A registered op returns an empty vector for each None."""
    return inputs, [x for x in results[2:] if x is not None and x.ndim > 1]


def _fake_output(inputs: Inputs) -> Tensor:
    return inputs.v.new_empty(inputs.v.shape)


def _fake_recurrent(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    shape, dtype = inputs.states_shape(inputs.sequences.size), accumulator_dtype(inputs.q.dtype)
    return _fake_output(inputs), inputs.q.new_empty(shape, dtype=dtype) if inputs.keep_state else None


def _fake_gradients(task: Backward) -> Gradients:
    return tuple([None if x is None else x.new_empty(x.shape) for x in task.inputs[:6]])  # type: ignore[return-value]
