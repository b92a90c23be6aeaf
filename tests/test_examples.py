"""The examples, on the commands that their docstrings give."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import require
from tests.support.servers import ROOT, launch, until

EXAMPLES = ["fastapi_service", "flask_service"]
QUESTION = {"prompt": "hello"}


def command(name, address, directory):
    lines = (ROOT / "examples" / f"{name}.py").read_text().splitlines()
    program, *arguments = next(line for line in lines if f"{name}:app" in line).split()
    host, port = address
    where = ["--port", port] if program == "uvicorn" else ["--bind", f"{host}:{port}", "--no-control-socket"]
    return [require(program), *arguments, *where]


@pytest.fixture(scope="module", params=EXAMPLES)
def client(request):
    name = request.param
    with launch(name, partial(command, name)) as server, server.client() as client:
        yield client


def gauge(client, name, class_name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families if family.name == name for sample in family.samples]
    return sum(sample.value for sample in samples if sample.labels["class"] == class_name)


def test_chat(client):
    response = client.post("/chat", json=QUESTION, headers={"X-Deadline-Ms": "20000"})
    assert response.json() == {"answer": "hello: done in 3 steps"}


def test_a_run_stops_at_its_deadline(client):
    assert client.post("/reports/tides", headers={"X-Deadline-Ms": "1000"}).status_code == 504


def test_chat_is_served_while_batch_work_queues(client):
    with ThreadPoolExecutor(4) as threads:
        reports = [threads.submit(client.post, "/reports/tides") for _ in range(4)]
        until(lambda: gauge(client, "tidegate_waiting", "batch") == 1)
        assert gauge(client, "tidegate_in_flight", "batch") == 3
        assert client.post("/chat", json=QUESTION).status_code == 200
        assert client.get("/health").json() == {"ok": True}
        assert client.get("/readyz").status_code == 200
    assert [report.result().json() for report in reports] == [{"report": "tides: done in 20 steps"}] * 4
