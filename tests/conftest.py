import gc
import inspect
import io
import logging
import os
from contextlib import closing
from functools import partial

import pytest
import torch

from fla_layers.runtime.op import forget_plans
from tests.overhead import quick_compiler, with_stack_room
from tests.ranks import RankPool

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow, as on a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_if(condition): marks as slow the cases whose parameters meet it")
    # It walks all loggers of torch and transformers six times for each test. Without it, warnings go to stderr.
    config.pluginmanager.set_blocked("logging-plugin")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    # Parallel workers that each take every core spend their time waiting for one another. NumPy, which does the
    # interpreter's matrix products, reads this only at its import, so it is set before the workers start.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


def pytest_collection(session):
    gc.disable()
    session.perform_collect = partial(with_stack_room, session.perform_collect)


def pytest_itemcollected(item):
    for mark in list(item.iter_markers("slow_if")):
        (condition,) = mark.args
        if condition(*(item.callspec.params[name] for name in inspect.signature(condition).parameters)):
            item.add_marker("slow")


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers.
    gc.freeze()
    gc.enable()
    if not torch.cuda.is_available():  # on a GPU, garbage would hold memory that other workers need
        gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and not (item.config.getoption("slow") or torch.cuda.is_available()):
        pytest.skip("slow: `make test-slow` runs it")
    item.runtest = partial(with_stack_room, item.runtest)


@pytest.fixture(autouse=True, scope="session")
def compiler_without_statistics():
    quick_compiler()


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Trainer collects garbage at each run, and would walk all that the compiler's tests left in its caches."""
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    # torch.manual_seed formats a traceback for each kind of device that has not started.
    (torch.manual_seed if torch.cuda.is_available() else torch.default_generator.manual_seed)(0)


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests replace what plans are made from."""
    yield
    forget_plans()


@pytest.fixture(autouse=True)
def quick_interpreter():
    with pytest.MonkeyPatch.context() as patches:
        if not torch.cuda.is_available():
            from tests.interpreter import check_bound_launches, speed_up

            speed_up(patches)
            check_bound_launches(patches)
        yield patches


@pytest.fixture
def logged():
    """A function that gives what has been logged so far. It stands in for `caplog`, which needs the blocked plugin."""
    handler = logging.StreamHandler(text := io.StringIO())
    logging.root.addHandler(handler)
    yield text.getvalue
    logging.root.removeHandler(handler)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with closing(RankPool(tmp_path_factory)) as ranks:
        yield ranks
