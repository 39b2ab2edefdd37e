"""An audit can stop at `rules/`. tests/kinds/test_contract.py shows that each kind does nothing without a permit."""

import ast
import re
from pathlib import Path

import jobtrack

PACKAGE = Path(jobtrack.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
RULES = {name: source for name, source in SOURCES.items() if name.startswith("rules/")}
ENDS_SOMETHING = re.compile(
    r"os\.(kill|killpg|unlink|remove|rmdir)|shutil\.rmtree|signal\.pidfd_send_signal|signals\.(send|deliver|dismiss)"
    r"|.*\.(cancel|cancel_once|terminate|send_signal|unlink)|.*\.shmctl|self\._client\.(stop|remove|remove_networks)"
)
# Only a kind's `end` leads here.
WITH_A_PERMIT = {
    "kinds/containers/engine.py",
    "kinds/paths/on_disk.py",
    "kinds/processes/sender.py",
    "kinds/slurm/connect.py",
    "kinds/slurm/kind.py",
    "kinds/slurm/pyslurm_backend.py",
    "linux/signals.py",
    "resources/shm.py",
    "resources/system_v.py",
}
OF_JOBTRACK_ITSELF = {
    "base/helper_process.py": "its helpers, and the commands that it has started",
    "history/expiry.py": "the history's files",
    "kinds/commands/record.py": "an undo command's file",
    "kinds/commands/running.py": "an undo command that it has started, and its output",
    "kinds/paths/record.py": "a TMPDIR that it has just made",
    "kinds/processes/finder.py": "it resumes a process that it has stopped with a permit",
    "kinds/processes/stacks.py": "it asks the plugin for stacks, with a signal that a process ignores by default",
    "kinds/ssh/cli.py": "a visit's ledger",
    "ledger/files.py": "its temporary files",
    "ledger/updates.py": "journals",
    "pytest_support/reaping.py": "it cancels a Pool's own ending of its workers, which would need no permit",
    "reap/steps.py": "a run's anchor",
    "record/keeper.py": "it passes its caller's signals on to its own child",
    "supervise/anchor.py": "the anchor, and it passes its caller's signals on to its own child",
    "supervise/run.py": "its guard, its sentinel and itself",
}


def calls_in(source):
    return [ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]


def test_only_decide_makes_a_permit():
    makers = [name for name, source in SOURCES.items() for call in calls_in(source) if re.search(r"\bPermit\b", call)]
    assert makers == ["rules/permission.py"]
    assert [name for name, source in SOURCES.items() if re.search(r"permit\w*\._replace", source)] == []


def test_no_other_module_signals_cancels_or_removes():
    found = {name for name, source in SOURCES.items() if any(map(ENDS_SOMETHING.fullmatch, calls_in(source)))}
    assert found == WITH_A_PERMIT | OF_JOBTRACK_ITSELF.keys()


def test_the_rules_can_reach_no_file_no_process_and_no_clock():
    for source in RULES.values():
        imported = re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", source)
        assert {name for name in imported if not name.startswith("jobtrack.rules")} <= {
            "collections.abc",
            "enum",
            "typing",
            "jobtrack.results",
        }
        assert not {"open", "print", "eval", "exec", "__import__"}.intersection(calls_in(source))


def test_the_rules_are_short():
    assert sum(source.count("\n") for source in RULES.values()) < 900
