import pytest

from .http_rig import KINDS, Backend, calling, running


@pytest.fixture
def backend():
    with running(Backend()) as server:
        yield server


@pytest.fixture(params=KINDS)
def call(request):
    with calling(request.param) as call:
        yield call
