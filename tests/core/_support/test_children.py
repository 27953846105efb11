import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from onnxport._support import children
from onnxport._support.children import Child
from onnxport._support.this_process import repeating
from onnxport.errors import InputError

both_ways = pytest.mark.parametrize("fork", [True, False], ids=["forked", "spawned"])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@both_ways
def test_results_errors_and_messages_come_back(fork):
    messages = []
    with Child(os.getpid, fork=fork, on_message=messages.append) as child:
        pid = child.result(60)
        child.submit(partial(children.send, "a step"))
        assert child.result(60) is None
        child.submit(partial(int, "no number"))
        with pytest.raises(ValueError, match="no number"):
            child.result(60)
    assert pid != os.getpid() and is_gone(pid)
    assert messages == ["a step"]


def test_an_error_of_ours_keeps_its_fix():
    def fail():
        raise InputError("The cause.", "The fix.")

    with Child(fail, fork=True) as child, pytest.raises(InputError) as caught:
        child.result(60)
    assert (caught.value.message, caught.value.fix) == ("The cause.", "The fix.")


@both_ways
def test_a_crash_is_named(fork):
    work = partial(signal.raise_signal, signal.SIGKILL)
    with Child(work, fork=fork) as child, pytest.raises(children.Crashed, match="Killed"):
        child.result(60)


def test_a_crash_is_seen_though_a_grandchild_holds_the_pipe():
    def leave_an_orphan():
        if os.fork() == 0:
            time.sleep(600)
        os._exit(3)

    child = Child(leave_an_orphan, fork=True, is_job=True)
    with child, pytest.raises(children.Crashed, match="exit 3"):
        child.result(60)


@both_ways
def test_a_wait_ends_at_its_limit(fork):
    with Child(partial(time.sleep, 600), fork=fork) as child, pytest.raises(children.TimedOut):
        child.result(0.2)


@pytest.mark.parametrize(("fork", "no_fork"), [(True, ""), (False, ""), (False, "1")])
def test_a_child_ends_when_its_parent_is_killed(fork, no_fork):
    script = f"""
import functools, os, time
from onnxport._support.children import Child
child = Child(os.getpid, fork={fork})
print(child.result(60), flush=True)
child.submit(functools.partial(time.sleep, 600))
time.sleep(600)
"""
    environment = os.environ | {"ONNXPORT_NO_FORK": no_fork}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        pid = int(parent.stdout.readline())
        assert not is_gone(pid)
        parent.kill()
    wait_until(lambda: is_gone(pid))


def test_a_job_takes_its_processes_and_temporary_files_with_it():
    def start_work():
        import tempfile

        return subprocess.Popen(["sleep", "600"]).pid, tempfile.mkdtemp()

    with Child(start_work, fork=True, is_job=True) as child:
        pid, folder = child.result(60)
        assert Path(folder).is_dir() and not is_gone(pid)
    assert not Path(folder).exists()
    wait_until(lambda: is_gone(pid))


def test_the_display_s_thread_never_runs_during_a_fork():
    ticks, threads_at_fork = [], []

    def note_threads():
        threads_at_fork.append([thread.name for thread in threading.enumerate()])

    # The first thing that happens after the fork is the restart, so the threads are listed there.
    with repeating(lambda: ticks.append(1), 0.001):
        note_threads()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("onnxport._support.this_process._Ticker.start", lambda _: note_threads())
            if (pid := os.fork()) == 0:
                os._exit(0)
        os.waitpid(pid, 0)
    assert ["onnxport-ticker" in names for names in threads_at_fork] == [True, False]
    with repeating(lambda: ticks.append(1), 0.001), Child(os.getpid, fork=True) as child:
        child.result(60)
        ticks.clear()
        wait_until(lambda: ticks)


def test_an_error_keeps_its_type_when_dask_would_pickle_its_cause():
    class LibraryError(Exception):
        """A local class does not pickle."""

    def work():
        from tblib import pickling_support

        pickling_support.install()
        raise InputError("bad") from LibraryError()

    with Child(work, fork=True) as child, pytest.raises(InputError, match="bad"):
        child.result(60)
