"""Says what became of each process of a reap, and when there was less evidence than usual to go on."""

import signal
from collections.abc import Iterator, Mapping, Sequence

from jobtrack.base import text
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import label, procfs, signals
from jobtrack.linux.mark import short
from jobtrack.results import GpuUse, Item, ItemKind, Outcome

_LEFT_ALIVE = {
    Verdict.SPARED: Outcome.SPARED,
    Verdict.BYSTANDER: Outcome.SPARED,
    Verdict.SHARED: Outcome.SPARED,
    Verdict.DOUBTFUL: Outcome.UNKNOWN,
    Verdict.OTHER_USER: Outcome.REMAINS,
}


def test_of(claim: Claim, ledger: Ledger) -> str:
    own = label.maker(claim.details.label) == claim.process.pid
    return "" if own else ledger.test_name(claim.trace.run, claim.details.label)


class Describer:
    def __init__(
        self, survey: Finder, ledger: Ledger, followed: Mapping[str, Outcome], host: str, *, dry_run: bool
    ) -> None:
        self._survey = survey
        self._ledger = ledger
        self._followed = followed
        self._host = host
        self._dry_run = dry_run
        self._secrets = text.secret_values()
        self._shown: dict[tuple[str, tuple[str, ...]], tuple[str, str]] = {}

    def item(self, claim: Claim, gpus: tuple[GpuUse, ...], waited: float) -> Item:
        process, argv = claim.process, claim.details.argv
        outcome, detail = self._fate(claim, gpus, waited)
        if (process.name, argv) not in self._shown:
            self._shown[process.name, argv] = text.masked(process.name), text.command_line(argv, self._secrets)
        name, command = self._shown[process.name, argv]
        run, evidence, test = claim.trace.run.id, claim.trace.evidence, test_of(claim, self._ledger)
        return Item(
            ItemKind.PROCESS, str(process.pid), outcome, evidence, run, self._host, name, command, detail, test, gpus
        )

    def _fate(self, claim: Claim, gpus: tuple[GpuUse, ...], waited: float) -> tuple[Outcome, str]:
        identity, verdict = claim.process.identity, claim.verdict
        last_signal = self._survey.signalled.get(identity)
        if self._dry_run and verdict is Verdict.OWNED:
            return Outcome.PLANNED, ""
        if not (now := procfs.living(identity)):
            if last_signal:
                return Outcome.ENDED, signal.Signals(last_signal).name
            return Outcome.GONE, "ended with its job" if claim.trace.job else "ended meanwhile"
        if verdict is Verdict.SHARED and gpus:
            return Outcome.REMAINS, f"{verdict.value}, but it holds a GPU: jobtrack reap --pid {now.pid}"
        if verdict is Verdict.DOUBTFUL:
            return Outcome.UNKNOWN, f"left: {verdict.value}. To end it: jobtrack reap --pid {now.pid}"
        if verdict is Verdict.OTHER_USER and identity == claim.trace.run.root:
            return Outcome.NOT_OURS, "it is not a process of the ledger's owner"
        if verdict in _LEFT_ALIVE:
            return _LEFT_ALIVE[verdict], verdict.value
        if verdict is Verdict.FOLLOWS_JOB:
            fate = self._followed.get(claim.trace.job, Outcome.UNKNOWN)
            if fate in (Outcome.GONE, Outcome.PLANNED) and self._dry_run:
                return Outcome.PLANNED, f"goes with Slurm job {claim.trace.job}"
            known = fate in (Outcome.SPARED, Outcome.REQUESTED, Outcome.UNKNOWN)
            return fate if known else Outcome.REMAINS, f"inside Slurm job {claim.trace.job}, which has not ended"
        if identity in self._survey.refused:
            return Outcome.REMAINS, "it may not be signalled by this user"
        if last_signal != signal.SIGKILL:
            return Outcome.REMAINS, "time ran out"
        return Outcome.REMAINS, f"in state {now.state} for {waited:.0f} s after SIGKILL: drain {self._host}"


def weak_evidence(run: Run) -> str:
    """A note for a run with less evidence than usual. Empty for any other."""
    if run.origin is Origin.PID_FILE:
        return "pytest.pid has no journal, so there was only the process tree to go on: orphans could not be traced"
    if run.origin is Origin.JOURNAL and not run.opened.marked:
        evidence = "its variable and the process tree" if run.opened.exported else "the process tree"
        return f"run {short(run.id)}: the mark was refused, so there was only {evidence} to go on"
    return ""


def notes(runs: Sequence[Run], survey: Finder) -> Iterator[str]:
    yield from filter(None, map(weak_evidence, runs))
    if survey.signalled and not signals.have_pidfds():
        yield "pidfds are not available here, so each signal was a kill() right after a check of the start time"
