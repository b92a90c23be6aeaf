import pytest

from .site import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    with site.stack:
        yield site
        logs = [server.log() for server in site.servers if server.directory.exists()]
        print(*(log[-5000:] for log in logs), sep="\n")
    assert not any("ERROR tidegate" in log for log in logs)


@pytest.fixture(params=["host", "redis"])
def kind(request):
    return request.param
