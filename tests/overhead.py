"""Costs of Python and of the compiler that check nothing."""


def with_stack_room(function, *args, **kwargs):
    """CPython maps and unmaps memory at each call that crosses the end of a 16 KiB piece of its stack.

    This function claims so much that it gets a large piece, half of which is left for what it calls.
    """
    return function(*args, **kwargs)


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**16)


def quick_compiler():
    """After each frame, the compiler flushes the processor's caches to time its guards for a log."""
    from torch._dynamo import guards  # imports Triton, so not before TRITON_INTERPRET is set

    guards.profile_guard_manager = lambda *_: 0.0
