import os

import numpy as np
import pytest
import skimage.data
from hypothesis import HealthCheck, settings

import maxmorph as mm
from maxmorph import _cpu
from tests.support import backends
from tests.support.cli_fixtures import (
    assert_command_fails,  # noqa: F401
    assert_command_succeeds,  # noqa: F401
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would otherwise send telemetry
# The workers share the cores, and PyTorch loads OpenMP before an operator can set it up.
os.environ["OMP_WAIT_POLICY"] = "passive"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # The fixtures only choose a back end, which holds for all examples alike.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=_cpu.get_instruction_sets())
def instruction_set(request):
    with backends.use_instruction_set(request.param) as name:
        yield name


@pytest.fixture(params=backends.BACKENDS)
def run_on_backend(request):
    """Yield run(function, *arguments), parametrised over all back ends."""
    with backends.use_backend(request.param) as call:
        yield call


@pytest.fixture(params=backends.PLAIN_BACKENDS)
def run_on_plain_backend(request):
    with backends.use_backend(request.param) as call:
        yield call


@pytest.fixture(params=backends.GPUS)
def cupy(request):
    with backends.use_gpu_library(request.param) as library:
        yield library


@pytest.fixture
def emulated_cupy():
    with backends.use_gpu_library("emulator") as library:
        yield library


@pytest.fixture(autouse=True)
def _restore_thread_count():
    thread_count = mm.get_num_threads()
    yield
    mm.set_num_threads(thread_count)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photo():
    """A grey photo without zeros, on which no pretrained model was trained."""
    return np.maximum(skimage.data.coffee()[..., 1], 1)
