"""The main case on real sockets: uvicorn's workers call the pretend provider through the real SDKs."""

import asyncio
import json
import socket
from argparse import ArgumentParser
from contextlib import ExitStack, contextmanager
from math import ceil
from time import monotonic

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.support.redis_server import redis_server, url_of
from tests.support.servers import serve, until
from tidegate.cli.demo.service import running
from tidegate.cli.demo.traffic import post

from . import tables
from .cases import CONCURRENCY, Call, Case
from .figures import figures
from .provider import RULES, SCRIPT_HEADER, Provider

WORKERS = 4
SDKS = ("openai", "anthropic")
CONTENDERS = ("no-gate", "fixed", "aiolimiter", "tidegate-host", "tidegate-redis")
# Finished, refused by the gate, broken by the provider, and out of time.
EXPECTED_STATUSES = {200, 429, 502, 503, 504}


def play(case, contender, sdk, seed, speed):
    """The case, `speed` times as fast. The figures are in the case's own time."""
    provider, runs = Provider(case.rule, case.tokens_a_minute, speed), case.runs(seed)
    with ExitStack() as stack:
        store = url_of(stack.enter_context(redis_server())) if contender == "tidegate-redis" else None
        settings = _settings(case, contender, speed)
        server = stack.enter_context(service(provider, sdk=sdk, store=store, speed=speed, **settings))
        replies, spent_in_time = asyncio.run(_load(case, runs, server.address, provider, speed))
        assert {status for status, _ in replies.values()} <= EXPECTED_STATUSES, server.log()
    finished = {number: seconds for number, (status, seconds) in replies.items() if status == 200}
    # In so short a play, the full bucket at the start and the calls after the end would flatter every contender.
    quota_tokens = case.own_rate * (case.seconds + RULES[case.rule][1])
    useful = sum(spent_in_time[number] for number in finished) / quota_tokens
    return figures(runs, finished, provider, quota_tokens)._replace(useful=useful)


async def _load(case, runs, address, provider, speed):
    """The replies, and what each run had spent when the case's time was over."""
    sending = asyncio.create_task(send(runs, address, case.deadline, speed))
    await asyncio.sleep(case.seconds / speed)
    spent = provider.spent.copy()
    return await sending, spent


def _settings(case, contender, speed):
    """For `agent`."""
    if contender == "no-gate":
        return {"deadline": case.deadline / speed}
    if contender == "aiolimiter":
        return {"deadline": case.deadline / speed, "limiter": [case.tokens_a_minute / WORKERS, 60 / speed]}
    if contender == "fixed":  # the best in virtual time
        return {"concurrency": ceil(case.full_concurrency())}
    return {"concurrency": CONCURRENCY, "quota": {}}


@contextmanager
def service(provider, **settings):
    with _serving(provider) as url:
        env = {"QUOTA_AGENT": json.dumps({"provider": url, **settings}), "no_proxy": "*", "NO_PROXY": "*"}
        with serve("uvicorn", f"{__package__}.agent:app", workers=WORKERS, env=env) as server:
            until(lambda: server.log().count("startup complete") == WORKERS, explain=server.log)
            yield server


async def send(runs, address, deadline, speed):
    """Each run's status and seconds, by its number."""
    began = monotonic()

    async def caller(run):
        await asyncio.sleep(began + run.at / speed - monotonic())
        calls = [Call(*call[:2], call.model_seconds / speed, call.tool_seconds / speed) for call in run.calls]
        headers = f"X-Deadline-Ms: {deadline / speed * 1000:.0f}\r\n{SCRIPT_HEADER}: {json.dumps([run.number, calls])}"
        status = await post(address, "/agent", headers)
        return run.number, (status, (monotonic() - began) * speed - run.at)

    return dict(await asyncio.gather(*map(caller, runs)))


@contextmanager
def _serving(provider):
    def route(path, answer):
        async def endpoint(request):
            await request.body()
            worker, number, fields = json.loads(request.headers[SCRIPT_HEADER])
            provider.callers.add(worker)
            reply = answer(number, call := Call(*fields))
            if reply.status == 200:
                await asyncio.sleep(call.model_seconds)
            return JSONResponse(reply.body, reply.status, reply.headers)

        return Route(path, endpoint, methods=["POST"])

    app = Starlette(routes=[route("/v1/chat/completions", provider.openai), route("/v1/messages", provider.anthropic)])
    with socket.create_server(("127.0.0.1", 0)) as listener, running(app, listener) as (host, port):
        yield f"http://{host}:{port}"


def main():
    parser = ArgumentParser("python -m tests.benchmarks.quota.sockets", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--sdks", nargs="+", choices=SDKS, default=SDKS)
    parser.add_argument("--seconds", type=float, default=60, help="of arrivals for each play (default: %(default)s)")
    parser.add_argument("--speed", type=int, default=10, help="how much faster time passes (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    case = Case(seconds=options.seconds * options.speed)
    results = {
        f"{sdk} SDK": {each: play(case, each, sdk, options.seed, options.speed) for each in options.contenders}
        for sdk in options.sdks
    }
    print(f"{WORKERS} workers, and {case.seconds:g} s of the main case in {options.seconds:g} s. Seed {options.seed}.")
    print(tables.all_figures(results), tables.other_targets(results), sep="", end="")


if __name__ == "__main__":
    main()
