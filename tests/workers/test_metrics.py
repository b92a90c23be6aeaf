"""A server's totals, from any of its workers."""

import signal


def test_counters_do_not_fall_when_a_worker_dies_and_its_gauges_go(site, kind):
    store = site.store(kind) if kind == "redis" else None
    app = site.serve("gunicorn-gthread", 4, store, workers=2, preload=True)
    victim, survivor = app.workers()
    assert [worker.send().status for worker in (victim, victim, survivor)] == [200] * 3
    survivor.until(running=0)
    victim.hold()
    before = survivor.scrape()
    assert (before["admitted_total"], before["in_flight"]) == (4, 1)
    victim.signal(signal.SIGKILL)
    workers = app.workers(but=[victim])
    survivor.until(running=0)
    counters = [name for name in before if name.endswith(("_total", "_count", "_sum", "_bucket"))]
    counters = [name for name in counters if not name.startswith(("python_", "process_"))]
    for worker in workers:
        after = worker.scrape()
        assert {name: after[name] for name in counters} == {name: before[name] for name in counters}
    assert [worker.send().status for worker in workers] == [200] * 2
    assert survivor.scrape()["admitted_total"] == 6


def test_prometheus_clients_multiprocess_mode(site, tmp_path):
    (tmp_path / "prometheus").mkdir()
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "prometheus")}
    workers = site.serve("gunicorn-gthread", 3, workers=2, env=env).workers()
    for worker in (*workers, workers[0]):
        worker.hold()
    for worker in workers:
        for path in ("/metrics", "/control/registry"):
            scrape = worker.scrape(path)
            assert (scrape["in_flight"], scrape["admitted_total"], scrape["app_boots_total"]) == (3, 3, 2)
