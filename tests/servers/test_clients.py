"""Real clients are refused, wait as they are told, and then succeed."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from tests.support.programs import require
from tests.support.servers import PATIENCE

from .probe import MAIN, on


def openai_sdk(url):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="unused", http_client=direct) as client:
        return client.chat.completions.create(model="any", messages=[]).choices[0].message.content


def urllib3_retry(url):
    with urllib3.PoolManager(retries=urllib3.Retry(3, allowed_methods=None), timeout=PATIENCE) as pool:
        return pool.request("POST", f"{url}/chat/completions").data.decode()


def curl_retry(url):
    command = [require("curl"), "--silent", "--fail", "--noproxy", "*", "--retry", "3", "--data", "{}"]
    return subprocess.check_output([*command, f"{url}/chat/completions"], text=True, timeout=PATIENCE)


@on(*MAIN)
@pytest.mark.parametrize("client", [openai_sdk, urllib3_retry, curl_retry])
def test_a_refused_client_waits_as_told_and_then_succeeds(probe, client, record_property):
    if client is curl_retry:
        require("curl")
    if client is openai_sdk:
        pytest.importorskip("openai")  # slow to import, which would lengthen the holder's run and so the advice
    probe.install(max_waiting=0, classes=[{"name": "default", "routes": ["*"], "service_time": 1.2}])
    probe.hold()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client, probe.server.url)
        probe.until_event("shed", "queue_full")
        probe.release()
        assert "hello" in answer.result()
    shed, start = probe.events("shed")[-1], probe.events("start")[-1]
    record_property("told and waited", (shed["retry_after"], start["at"] - shed["at"]))
    # Longer than any of these clients would pause by itself.
    assert start["at"] - shed["at"] >= shed["retry_after"] > 1.1
