"""What is still at work when a command or a script has ended by itself gets to finish."""

import gzip
import re
import subprocess
import sys

import pytest

from tests.support.guards import guards
from tests.support.runner import HookedJob
from tests.support.sandbox import RUN, wait_until

NUMBERS = "".join(f"{number}\n" for number in range(1, 1001))
BUSY = "end = time.monotonic() + 2.5\nwhile time.monotonic() < end: pass"
PATIENT = {"JOBTRACK_GRACE": "600"}
UPLOAD = "for part in $(seq 25); do echo $part; sleep 0.1; done; touch uploaded"


@pytest.mark.parametrize(
    "script",
    [
        "seq 1000 > >(sleep 1.5; gzip >out.gz)",
        "seq 1000 > >(cat | { sleep 1.5; gzip; } >out.gz)",
        "mkfifo pipe; { sleep 1.5; gzip >out.gz; } <pipe & seq 1000 >pipe",
        "seq 1000 > >(python slow.py)",
        "seq 1000 > >(gzip >part.gz; sleep 3; mv part.gz out.gz)",
    ],
    ids=["unread input", "a pipeline", "a named pipe", "all read, and computing", "all read, and quiet"],
)
def test_a_filter_finishes_also_where_the_log_is_a_file(box, script):
    write = "gzip.open('out.gz', 'wb').write(data)"
    box.write("slow.py", f"import gzip, sys, time\ndata = sys.stdin.buffer.read()\n{BUSY}\n{write}")
    result = box.run([*RUN, "bash", "-c", script], PATIENT)
    assert result.err == ""
    assert gzip.decompress((box.path / "out.gz").read_bytes()).decode() == NUMBERS


@pytest.mark.parametrize(
    "script",
    ["sleep 600 | cat &", "exec 3<&0; (while :; do :; done) <&3 &", "echo x | jobtrack spare -- setsid -f sleep 600"],
    ids=["waiting for input", "busy with run's own input", "spared"],
)
def test_what_is_no_filter_at_work_is_not_waited_for(box, script):
    assert box.run([*RUN, "bash", "-c", script], PATIENT, stdin=b"unread", timeout=60).code == 0


@pytest.mark.parametrize(
    "script",
    [
        "exec > >(gzip >out.gz) 2>&1; sleep 600 & seq 1000",
        "exec 2> >(gzip >out.gz); sleep 600 & seq 1000 >&2",
        "{ sleep 600 & seq 1000; } > >(grep -v debug | gzip >out.gz) 2>&1",
        "(seq 1000; exec sleep 600) 2>&1 | gzip >out.gz &",
    ],
    ids=["both streams", "errors only", "two filters", "the leak's own"],
)
def test_a_log_is_whole_though_a_leak_holds_its_pipe(box, script):
    assert box.run([*RUN, "bash", "-c", script], PATIENT, timeout=60).code == 0
    assert gzip.decompress((box.path / "out.gz").read_bytes()).decode() == NUMBERS
    assert box.processes() == []


@pytest.mark.parametrize("between", ["", "tee copy |"], ids=["directly", "behind tee"])
def test_the_data_of_a_leak_is_not_taken_for_whole(box, between):
    writer, reader = "echo $BASHPID >writer; exec sleep 600", "echo $BASHPID >reader; cat; : >published"
    script = f"({writer}) | {between} ({reader}) & until [ -s writer -a -s reader ]; do sleep 0.01; done"
    log = box.run(["jobtrack", "run", "-vv", "--", "bash", "-c", script], PATIENT, timeout=60).err
    assert not (box.path / "published").exists()
    # With the wrong order, the reader would still be too slow most of the time.
    signalled = re.findall(r"sent SIGTERM to pid (\d+)", log)
    reader_pid, writer_pid = ((box.path / name).read_text().strip() for name in ("reader", "writer"))
    assert signalled.index(reader_pid) < signalled.index(writer_pid)


def test_a_filter_that_never_finishes_is_ended_after_the_grace(box):
    assert "killed 1 process" in box.run([*RUN, "bash", "-c", "echo x > >(exec sleep 600)"]).err


def test_a_cancel_ends_the_wait_for_a_filter(box):
    script = "echo x > >(while kill -0 $$; do :; done 2>/dev/null; echo behind; exec sleep 600)"
    wrapper = box.start([*RUN, "bash", "-c", script], PATIENT, stdout=subprocess.PIPE)
    assert wrapper.stdout.readline() == b"behind\n"
    wrapper.terminate()
    assert wrapper.wait(60) == 0


@pytest.mark.parametrize(
    "script",
    [
        f"({UPLOAD}) &",
        f"({UPLOAD}) 2>&1 | cat &",
        f"exec > >(cat) 2>&1; ({UPLOAD}) &",
        "(python busy.py; touch uploaded) &",
        f"sleep 600 & ({UPLOAD}) &",
    ],
    ids=["alone", "into a filter", "behind the script's filter", "silent", "beside an idle one"],
)
def test_the_hooks_guard_waits_for_a_background_command_that_works(box, script):
    job = HookedJob(box, 1)
    box.write(job.checkout / "busy.py", f"import time\n{BUSY}")
    job.start(script)
    assert job.wait()
    assert (job.checkout / "uploaded").exists()


@pytest.mark.parametrize("behind", ["", "2>&1 | cat", "| cat"], ids=["alone", "into a filter", "output into a filter"])
@pytest.mark.parametrize("held", ["socket.create_server(('127.0.0.1', 0))", "open(os.environ['CARD'])"])
def test_a_busy_server_or_gpu_worker_gets_only_the_grace(box, gpus, held, behind):
    code = f"import os, socket, time\nheld = {held}\nwhile True: print(flush=True); time.sleep(0.01)"
    job = HookedJob(box, 1, JOBTRACK_IDLE_WAIT="600", CARD=gpus.device("nvidia0"))
    job.start(f"({sys.executable} {box.write('worker.py', code)}; true) {behind} &")
    assert job.wait()


def test_a_cancel_ends_the_guards_wait_for_a_detached_command(box):
    job = HookedJob(box, 1, JOBTRACK_IDLE_WAIT="600")
    job.start("setsid sh -c 'for _ in $(seq 6000); do echo part; sleep 0.1; done' &")
    wait_until(lambda: job.log.count(b"part") > 10)
    assert job.cancel()
    wait_until(lambda: not guards(box))


def test_the_guard_waits_no_longer_than_the_jobs_timeout(box):
    job = HookedJob(box, 1, JOBTRACK_IDLE_WAIT="600", CI_JOB_STARTED_AT="2020-01-01T00:00:00Z", CI_JOB_TIMEOUT="60")
    job.start("while :; do sleep 0.1; done &")
    assert job.wait()


def test_a_new_job_does_not_wait_for_another_jobs_background_command(box):
    earlier, later = HookedJob(box, 1), HookedJob(box, 2, JOBTRACK_GRACE="3600", JOBTRACK_DEADLINE="3600")
    earlier.start(f"(until [ -e {box.path}/go ]; do echo part; sleep 0.1; done; touch uploaded) &")
    wait_until(lambda: earlier.log.count(b"part") > 10)
    later.start(f"touch {box.path}/go")
    assert later.wait()
    assert earlier.wait()
    assert (earlier.checkout / "uploaded").exists()
