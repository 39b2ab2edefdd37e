"""Jobs behind a real login host. test_contract.py has what holds for every backend."""

import shlex
import shutil
import time

import pytest

from tests.support.hangs import PATIENT
from tests.support.sandbox import NOBODY, gist, gitlab, wait_until
from tests.support.slurm import HELD
from tests.support.ssh_hosts import SHELLS, detached

JOB = gitlab(1)
SUBMIT = f"sbatch {HELD}"


@pytest.fixture
def login(box, slurm, hosts):
    """It has Slurm and no jobtrack. The agent has jobtrack and no Slurm."""
    host = hosts.start("login", with_jobtrack=False, chatty=True)
    for name in (".bashrc", ".zshenv"):
        with (host.home / name).open("a") as start_up:
            start_up.write(f"export SLURM_CONF={slurm.conf}\n")
    box.write(host.home / ".tcshrc", f"setenv SLURM_CONF {slurm.conf}\necho hello\n")
    box.env["SLURM_CONF"] = "/nonexistent"
    return host


def start_up_with(login, lines):
    with (login.home / ".bashrc").open("a") as start_up:
        start_up.write(f"{lines}\n")


@pytest.mark.parametrize("shell", SHELLS)
def test_a_direct_sbatch_is_captured_a_colleagues_job_stays_and_the_host_is_not_visited(
    box, slurm, hosts, login, shell
):
    colleague = slurm.submit("--hold")
    sent = {"SLURM_CONF": slurm.conf} if shell == "dash" else {}  # It reads no start-up file.
    hosts.abandon(f"ssh {shell}@login 'cd / && {SUBMIT} && {SUBMIT}' >out.txt", env=JOB | sent)
    jobs = set(slurm.queue()) - {colleague}
    logins = login.logins

    result = hosts.reap(env=JOB | sent | PATIENT)

    assert result.code == 0, result
    assert result.outcomes("job") == dict.fromkeys(jobs, "ended")
    assert {one["id"] for one in result.json["whereabouts"] if one["waits_for"] == "JobHeldUser"} == jobs
    assert {(item["host"], item["evidence"]) for item in result.items("job")} == {("login", "captured")}
    assert list(slurm.queue()) == [colleague]
    assert login.logins == logins + 2, "one to note why the jobs wait, and one to end them"
    assert "jobtrack" not in (box.path / "out.txt").read_text()
    assert not (box.output / "jobs.txt").exists()
    assert box.journals() == []


@pytest.mark.parametrize(
    "script",
    [
        f"ssh login {SUBMIT} --parsable",
        f"ssh login {SUBMIT} --quiet",
        f"ssh login 'id=$({SUBMIT})'",
        f"ssh -tt login {SUBMIT}",
        f"ssh login {SUBMIT} | true",
        f"ssh -f login {SUBMIT} | cat",
        "printf '#!/bin/sh\\nsleep 600\\n' | ssh login sbatch --output=/dev/null",
        "ssh login srun sh -c \"'touch $PWD/up; sleep 600'\" & until [ -e up ]; do sleep 0.01; done",
    ],
)
def test_each_way_to_submit_leaves_nothing(box, slurm, hosts, login, script):
    if "| true" in script:  # The start-up files would be the first to find that nobody reads.
        (login.home / ".bashrc").write_text(f"export SLURM_CONF={slurm.conf}\n")
    result = hosts.run(script)
    assert slurm.queue() == {}
    assert gist(result.err).count("cancelled 1 Slurm job") == 1, result
    assert result.err.endswith("Clean.\n")


def test_a_submission_that_outlives_its_client_is_waited_for(box, slurm, hosts, login):
    box.write(login.home / "slow", f"touch {box.path}/up; sleep 1.5")
    result = hosts.run(f"ssh login '. ./slow; {SUBMIT}' & until [ -e up ]; do sleep 0.01; done")
    assert "(submitted from this run's session)" in result.err
    assert result.err.endswith("Clean.\n")
    assert slurm.queue() == {}


def test_numbers_from_start_up_files_and_from_a_mock_cancel_nothing(box, slurm, hosts, login):
    colleague = slurm.submit("--hold")
    start_up_with(login, f"echo; echo {colleague}")
    box.write(login.home / "sbatch", f"#!/bin/sh\necho Submitted batch job {colleague}\n").chmod(0o755)
    recorder = "import sys; from jobtrack import JobTracker; JobTracker.record_job(sys.stdin.read(), via='login')"
    unfollowed = f"{hosts.folder}/bin/ssh login {SUBMIT}"
    hosts.run(f"""
        {unfollowed} | jobtrack record-job --via login -; {unfollowed} | python -c {shlex.quote(recorder)}
        ssh login {SUBMIT} --parsable; sleep 2; ssh login ./sbatch""")
    assert list(slurm.queue()) == [colleague]


def test_a_number_from_a_start_up_file_takes_no_older_job_when_sbatch_fails(box, slurm, hosts, login):
    colleague = slurm.submit("--hold")
    start_up_with(login, f"echo; echo {colleague}")
    time.sleep(3.1)  # Slurm keeps whole seconds, and two more are allowed for.
    hosts.shell(f"ssh login {SUBMIT} --partition=none | jobtrack record-job --via login -", env=JOB)
    assert hosts.reap(env=JOB | {"JOBTRACK_CLOCK_SKEW": "0"}).outcomes("job") == {colleague: "unknown"}
    assert list(slurm.queue()) == [colleague]


@pytest.mark.parametrize("listing", ["squeue -h --me -o %i", "squeue -h -o 'Submitted batch job %i'"])
def test_ids_that_a_command_merely_lists_keep_their_owners(box, slurm, hosts, login, listing):
    wait = f"touch {box.path}/up; until test -e {box.path}/go; do sleep 0.01; done"
    remote = shlex.quote(f"{SUBMIT} --parsable; {wait}; {listing}")
    script = f"jobtrack spare --host login; ssh login {SUBMIT}; ssh login {SUBMIT} --quiet; ssh login {remote}"
    run = box.start([*hosts.agent, "jobtrack", "run", "--ssh", "login", "--", "bash", "-ec", script])
    wait_until((box.path / "up").exists)
    colleague = slurm.submit("--hold")
    assert len(slurm.queue()) == 4
    box.write("go", "")
    run.wait()
    assert list(slurm.queue()) == [colleague]


def test_a_job_from_late_in_a_long_command_is_found(box, slurm, hosts, login):
    hosts.abandon(f"ssh login '{SUBMIT} | cat'", env=JOB)
    box.rewrite_journals(lambda record: record["data"].update(since=1) if record["type"] == "owns" else None)
    assert list(hosts.reap(env=JOB).outcomes("job").values()) == ["ended"]


def test_what_a_sourced_file_starts_is_ended_where_there_is_jobtrack_and_a_spare_there_is_refused(
    box, slurm, hosts, login
):
    hosts.start("node")
    workers = box.workers()
    sourced = box.write("env.sh", detached(workers, "double_fork").strip('"'))
    script = f"ssh node '. {sourced}; {SUBMIT}'; ssh login '. /dev/null; squeue'"
    assert (
        gist(hosts.run(script, env={"SLURM_CONF": slurm.conf}).err)
        == "jobtrack cancelled 1 Slurm job, and killed 1 process. Clean."
    )
    assert workers.left() == set()
    refused = hosts.run("ssh node jobtrack spare --job 12")
    assert refused.code == 2
    assert "the host that it came from" in refused.err


@pytest.mark.parametrize("offset", [-3600, 3600])
def test_the_clock_there_may_differ_and_the_proof_still_holds(box, slurm, hosts, login, offset):
    """The agent's clock is the one that is moved."""
    moved = f"""
        from jobtrack.base import clock; from jobtrack import cli; import sys
        real, earlier = clock.now, int(sys.argv.pop())
        clock.now = lambda: real() + {offset} - earlier
        cli.main()"""
    box.write("moved.py", moved)
    ours, reused = slurm.submit("--hold"), slurm.submit("--hold")
    hosts.shell(f"python moved.py record-job --via login {ours} 0; python moved.py record-job --via login {reused} 600")
    result = hosts.shell("python moved.py reap --json 0")
    assert result.outcomes("job") == {ours: "ended", reused: "unknown"}
    assert list(slurm.queue()) == [reused]


@pytest.mark.root
def test_the_user_there_decides_whose_job_it_is(box, slurm, hosts, login):
    theirs, roots = slurm.submit("--hold", user=NOBODY), slurm.submit("--hold")
    hosts.jobtrack("record-job", "--via", "other@login", theirs, roots)
    assert hosts.reap().outcomes("job") == {theirs: "ended", roots: "unknown"}
    assert list(slurm.queue()) == [roots]


def test_the_variables_there_change_nothing(box, slurm, hosts, login):
    start_up_with(login, "export SCANCEL_PARTITION=hidden SQUEUE_STATES=RUNNING SLURM_TIME_FORMAT=relative")
    hosts.jobtrack("record-job", job := slurm.submit("--hold"), env={"JOBTRACK_SLURM_HOST": " login\n"})
    assert hosts.reap().outcomes("job") == {job: "ended"}


def test_the_same_number_on_this_hosts_slurm_is_not_cancelled(box, slurm, hosts):
    job = slurm.submit("--hold")
    box.jobtrack("record-job", "--via", "down", job)
    result = box.reap()
    assert result.code == 3
    assert "down cannot be reached" in result.item(job)["detail"]
    assert list(slurm.queue()) == [job]


def test_a_login_host_that_hangs_delays_no_other_and_its_jobs_stay_for_the_next_reap(box, slurm, hosts, login):
    frozen = hosts.start("frozen")
    frozen.freeze()
    near, far = slurm.submit("--hold"), slurm.submit("--hold")
    hosts.shell(f"jobtrack record-job --via frozen {far}; jobtrack record-job --via login {near}")
    result = hosts.reap("--deadline", "5")
    assert result.code == 3
    assert result.outcomes("job") == {near: "ended", far: "unknown"}
    assert result.item(far)["host"] == "frozen"
    frozen.thaw()
    assert hosts.reap(env={"SLURM_CONF": slurm.conf}).outcomes("job") == {far: "ended"}
    assert box.journals() == []


def test_a_spared_host_is_not_visited_but_is_given_up_only_after_a_reap_has_failed(box, slurm, hosts, login):
    script = f"jobtrack spare --host login; ssh login ls; ssh login {SUBMIT}"
    assert gist(hosts.run(script).err) == "jobtrack cancelled 1 Slurm job. It spared 1 ssh host. Clean."
    hosts.abandon(script, env=JOB)
    login.power_off()
    assert hosts.reap(env=JOB).code == 3
    hosts.jobtrack("spare", "--host", "login")
    assert hosts.reap(env=JOB).code == 0
    assert box.journals() == []


def test_a_forced_commands_silence_is_no_empty_queue(box, hosts):
    forced = hosts.start("forced", settings=["ForceCommand true"])
    hosts.jobtrack("record-job", "--via", "forced", "12")
    result = hosts.reap()
    assert result.outcomes("job") == {"12": "unknown"}
    assert forced.logins == 1


def test_a_job_that_a_live_run_has_captured_is_not_taken_by_a_typed_id(box, slurm, hosts, login):
    hosts.start_run(f"ssh login {SUBMIT}", env=gitlab(2))
    (job,) = slurm.queue()
    hosts.jobtrack("record-job", "--via", "login", job, env=JOB)
    assert hosts.reap(env=JOB).outcomes("job") == {job: "not_ours"}
    assert list(slurm.queue()) == [job]


def test_a_job_that_a_neighbour_records_during_the_listing_is_not_taken_by_its_session(box, slurm, hosts, login):
    def waiting_for(name):
        return f"until [ -e {box.path}/{name} ]; do sleep 0.01; done"

    squeue = f'#!/bin/sh\ntouch {box.path}/listing; {waiting_for("recorded")}; exec {shutil.which("squeue")} "$@"\n'
    box.write("slow/squeue", squeue).chmod(0o755)
    start_up_with(login, "echo")
    hosts.abandon(f"ssh login {SUBMIT} --partition=none || true", env=JOB)
    remote = shlex.quote(f"ps -o sid= $$ >{box.path}/sid; touch {box.path}/up; {waiting_for('listing')}; {SUBMIT}")
    script = f"ssh login {remote} | jobtrack record-job --via login -; touch recorded; sleep 600"
    box.start([*hosts.agent, "bash", "-c", script], gitlab(2, JOBTRACK_OUTPUT_DIR=None))
    wait_until((box.path / "up").exists)
    # The ID of the failed call's session has since gone to the neighbour.
    sid = int((box.path / "sid").read_text())
    box.rewrite_journals(lambda record: record.get("kind") == "login" and record["data"].update(sid=sid, since=1))

    result = hosts.reap(env=JOB | {"JOBTRACK_SSH_PATH": box.path / "slow"})

    assert len(slurm.queue()) == 1, result


def test_via_takes_the_options_of_the_followed_call_and_a_spared_job_stays(box, slurm, hosts, login):
    recorded = slurm.submit("--hold")
    result = hosts.run(f"""
        jobtrack spare --job $(ssh -p {login.port} by-options {SUBMIT} | awk '{{id = $NF}} END {{print id}}')
        jobtrack record-job --via by-options {recorded}""")
    assert len(slurm.queue()) == 1
    assert recorded not in slurm.queue()
    assert gist(result.err) == "jobtrack cancelled 1 Slurm job. It spared 1 Slurm job. Clean."


def test_no_capture_holds_over_ssh_too(box, slurm, hosts, login):
    hosts.run(f"ssh login {SUBMIT}", "--no-capture")
    assert slurm.queue()
    assert login.logins == 1


def test_via_takes_no_option_and_doctor_asks_the_login_host(box, slurm, hosts, login):
    refused = hosts.jobtrack("record-job", "--via=-oProxyCommand=x", "12")
    assert refused.code == 2
    assert box.journals() == []

    def check(host):
        checks = hosts.jobtrack("doctor", "--json", env={"JOBTRACK_SLURM_HOST": host}).json["checks"]
        return next(one["status"] for one in checks if one["name"] == "slurm host")

    assert check("login") == "ok"
    assert check("down") == "fail"


@pytest.mark.parametrize(
    "call",
    ["ssh login sh $PWD/submit.sh", "ssh login <submit.sh", "ssh login sh -s <submit.sh", "ssh login . $PWD/submit.sh"],
)
@pytest.mark.parametrize("last_line", ["true", "exit 1"])
def test_the_job_of_a_script_is_found_by_its_session(box, slurm, hosts, login, call, last_line):
    colleague = slurm.submit("--hold")
    box.write("submit.sh", f"export SLURM_CONF={slurm.conf}\nid=$({SUBMIT})\necho submitted\n{last_line}\n")
    result = hosts.run(f"jobtrack spare --host login; {call} || true")
    assert result.out.endswith("submitted\n")
    assert "jobtrack-" not in result.out
    assert "cancelled 1 Slurm job" in result.err
    assert result.err.endswith("Clean.\n")
    assert list(slurm.queue()) == [colleague]


def test_what_a_script_submits_after_its_call_is_unknown(box, slurm, hosts, login):
    box.write("submit.sh", f"sleep 6; {SUBMIT}; touch {box.path}/submitted\n")
    script = "ssh login sh $PWD/submit.sh '>/dev/null 2>&1 &'; until [ -e submitted ]; do sleep 0.1; done"
    result = hosts.run(f"jobtrack spare --host login; {script}")
    assert "UNKNOWN  Slurm job" in result.err
    assert len(slurm.queue()) == 1
