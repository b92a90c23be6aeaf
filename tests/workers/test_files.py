"""The host store's files."""

import os
import shutil

import pytest

from tests.support.servers import until
from tidegate._stores.files import ring


def test_a_new_server_removes_the_files_of_dead_ones_only(site):
    def start():
        before = set(site.files.glob("*/*"))
        worker = site.serve("gunicorn-sync", 1).worker()
        worker.state()
        (directory,) = set(site.files.glob("*/*")) - before
        return worker, directory

    (_, of_live), (dead, of_dead) = start(), start()
    dead.app.server.stop()
    until(lambda: not ring(of_dead / "bell-0", b""))
    _, of_new = start()
    assert set(site.files.glob("*/*")) == {of_live, of_new}


@pytest.mark.parametrize("pattern", ["", "*/*/bell-0", "*/*/lock", "*/*/board-*", "*/*/tally-*"])
def test_workers_find_each_other_again_when_their_files_are_deleted(site, pattern):
    workers = site.serve("gunicorn-gthread", 2, workers=3, preload=True).workers()
    calls = [workers[0].hold(), workers[0].hold(), workers[1].queue(), workers[2].queue()]
    if pattern:
        for path in list(site.files.glob(pattern)):
            path.unlink(missing_ok=True)
    else:
        shutil.rmtree(site.files, ignore_errors=True)
    app = workers[0].app
    until(lambda: len({line.split()[0] for line in app.warnings() if "deleted" in line}) == 3, explain=app.warnings)
    for worker in workers:
        worker.until(running=2, waiting=2, all_running=2, all_waiting=2)
    site.release()
    assert [call.status for call in calls] == [200] * 4
    assert site.peak() == 2
    site.assert_shared_and_clean(workers, 2)
    assert [worker.scrape()["admitted_total"] for worker in workers] == [7] * 3


@pytest.mark.parametrize("fault", ["unwritable", "link", "open to the group"])
def test_without_a_safe_directory_a_worker_stays_in_memory_and_says_so_once(site, tmp_path, fault):
    root, elsewhere = site.files / f"tidegate-{os.geteuid()}", tmp_path / "elsewhere"
    elsewhere.mkdir(0o700)
    if fault == "unwritable":
        # Permissions would not stop root.
        site.files.rmdir()
        site.files.touch()
    elif fault == "link":
        root.symlink_to(elsewhere)
    else:
        root.mkdir()
        root.chmod(0o750)
    worker = site.serve("gunicorn-gthread", 2).worker()
    site.assert_shared_and_clean([worker], 2)
    assert worker.state()["scope"] == "memory"
    (warning,) = worker.app.warnings()
    assert all(words in warning for words in (str(site.files), "each worker by itself", "TIDEGATE_DIR"))
    assert not [*elsewhere.iterdir(), *site.files.glob("*/*")]
