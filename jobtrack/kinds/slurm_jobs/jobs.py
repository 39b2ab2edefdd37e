"""Cancels the jobs of some runs and watches them leave the queue, one round at a time."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm_jobs import matching, recorded, sessions
from jobtrack.kinds.slurm_jobs.matching import Part, Queue, RecordedJob
from jobtrack.kinds.slurm_jobs.sessions import Window
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.results import Item, ItemKind, Outcome
from jobtrack.slurm import config
from jobtrack.slurm.client import SlurmAbsent, SlurmError
from jobtrack.slurm.connect import Connection
from jobtrack.slurm.ids import JobId

_LEAVING = ("COMPLETING", "STAGE_OUT")
_MOST_OWNERS_ASKED = 1000
Key = tuple[int, JobId]


class Jobs:
    def __init__(self, options: Options, deadline: Deadline) -> None:
        self.items: dict[Key, Item] = {}
        # Whether the last round saw something that another round could change.
        self.waiting = False
        self.called_slurm = False
        # The fate of the jobs that some of the runs' processes are inside.
        self.followed: dict[str, Outcome] = {}
        self._options = options
        self._access = Connection(options, deadline)
        self._wants: dict[Key, RecordedJob] = {}
        self._runs_read: list[tuple[tuple[int, str], int]] = []
        self._first_state: dict[Key, str] = {}
        self._cancelled: set[Key] = set()
        self._attempts: Counter[Key] = Counter()
        self._errors: dict[Key, str] = {}
        self._own_job: dict[Key, list[JobId]] = {}

    def round(
        self,
        ledger: Ledger,
        runs: Sequence[Run],
        *,
        hold: Collection[str] = (),
        by_session: bool = False,
        followed: Collection[tuple[int, str]] = (),
    ) -> None:
        """Lists, matches and cancels. The jobs in `hold` have work going on inside them, and go in a later round."""
        self.waiting = False
        self._add_recorded(runs)
        windows = [one for run in runs if by_session and not run.finished for one in sessions.windows(run)]
        asked: dict[str, set[int]] = defaultdict(set)
        for uid, job in self._wants:
            asked[job.cluster].add(uid)
        for window in windows:
            asked[self._access.target(window.session.cluster)].add(window.run.uid)
        inside = [(uid, name, parsed) for uid, name in followed if (parsed := recorded.parsed(name))]
        for uid, _, job in inside:
            asked[self._access.target(job.cluster)].add(uid)
        self.called_slurm |= bool(asked)
        for cluster, uids in asked.items():
            keys = [key for key in self._wants if key[1].cluster == cluster]
            here = [window for window in windows if self._access.target(window.session.cluster) == cluster]
            names = {name: job for _, name, job in inside if self._access.target(job.cluster) == cluster}
            try:
                glance = not keys and not names and all(window.session.kind == "run" for window in here)
                queue = self._list(cluster, uids, keys, glance=glance)
            except SlurmError as error:
                self._could_not_look(error, ledger, keys, here)
                self.followed |= {name: Outcome.UNKNOWN for name in names if name not in self.followed}
                continue
            keys += self._add_unrecorded(ledger, runs, queue, cluster, here)
            fates = self._settle(ledger, queue, cluster, keys, hold)
            for name, job in names.items():
                row = next((part.row for part in queue.parts(job) if part.row.number == job.number), None)
                leaving = row is None or row.state in _LEAVING
                self.followed[name] = Outcome.GONE if leaving else fates.get(job.number, Outcome.REMAINS)

    def _key(self, want: RecordedJob) -> Key:
        return want.run.uid, want.id._replace(cluster=self._access.target(want.id.cluster))

    def _add_recorded(self, runs: Sequence[Run]) -> None:
        known_runs = [(run.key, run.submissions) for run in runs]
        if known_runs == self._runs_read:
            return
        self._runs_read = known_runs
        found, malformed = recorded.recorded(runs)
        for want in found:
            known = self._wants.get(key := self._key(want))
            # The latest record of an ID dates it, but the earliest knows best which test submitted it.
            if known:
                want = known._replace(recorded=max(known.recorded, want.recorded), sid=known.sid and want.sid)
            self._wants[key] = want
        for run, job in malformed:
            item = Item(ItemKind.JOB, job, Outcome.UNKNOWN, "recorded", run.id, detail="not a job ID")
            self.items[run.uid, JobId(0, cluster=job)] = item

    def _list(self, cluster: str, uids: set[int], keys: Sequence[Key], *, glance: bool) -> Queue:
        rows = self._access.ask(cluster, lambda slurm, by: slurm.jobs_of(uids, cluster, by), glance=glance)
        if any(job.step is not None for _, job in keys):
            return Queue(rows, self._access.ask(cluster, lambda slurm, by: slurm.steps_of(uids, cluster, by)))
        return Queue(rows)

    def _could_not_look(
        self, error: SlurmError, ledger: Ledger, keys: Sequence[Key], windows: Sequence[Window]
    ) -> None:
        for key in keys:
            if key not in self.items or self.items[key].outcome in (Outcome.REMAINS, Outcome.UNKNOWN):
                self._set(ledger, key, Outcome.UNKNOWN, text.masked(str(error)))
        for window in windows:
            # Where the run itself had no Slurm configuration, nothing can have been submitted.
            if window.session.cluster or not isinstance(error, SlurmAbsent):
                detail = f"cannot look for them: {text.masked(str(error))}"
                item = Item(ItemKind.JOB, "unrecorded", Outcome.UNKNOWN, "session", window.run.id, detail=detail)
                self.items[window.run.uid, JobId(0, cluster=window.run.id)] = item

    def _add_unrecorded(
        self, ledger: Ledger, runs: Sequence[Run], queue: Queue, cluster: str, windows: Sequence[Window]
    ) -> list[Key]:
        if not windows:
            return []
        taken = {run.key for run in runs}
        others = [run for run in ledger.runs.values() if run.key not in taken]
        added = []
        for lead in sessions.leads(queue.rows, windows, others, sessions.same_host, self._options.clock_skew):
            row, run = lead.row, lead.window.run
            if (key := (run.uid, JobId(row.whole, cluster=cluster))) in self._wants:
                continue
            if lead.doubt:
                name = text.masked(row.name)
                self.items[key] = Item(
                    ItemKind.JOB, str(key[1]), Outcome.UNTRACKED, "session", run.id, "", name, "", lead.doubt
                )
            else:
                self._wants[key] = RecordedJob(run, key[1], row.submitted, "session", lead.window.session.label)
                added.append(key)
        return added

    def _settle(
        self, ledger: Ledger, queue: Queue, cluster: str, keys: Sequence[Key], hold: Collection[str]
    ) -> dict[int, Outcome]:
        """Gives each job its outcome so far, and cancels what is due. Returns the fate of each row."""
        spared: dict[int, list[Part]] = defaultdict(list)
        for uid, job in recorded.spared(ledger.runs.values()):
            if self._access.target(job.cluster) == cluster:
                spared[uid] += queue.parts(job)
        own = _rows_of([] if cluster else [config.own_job()], queue)
        held = _rows_of(hold, queue)
        due: dict[Key, list[Part]] = {}
        rows: dict[Key, list[Part]] = {}
        missing = []
        for key in keys:
            want, everything = self._wants[key], queue.parts(key[1])
            objections = [matching.objection(want, part.row, self._options.clock_skew) for part in everything]
            ours = [part for part, objection in zip(everything, objections, strict=True) if not objection]
            rows[key] = wanted = matching.without(ours, spared[key[0]])
            if not wanted:
                missing += [key] if not everything and key not in self.items else []
                self._set_absent(ledger, key, ours, objections)
                continue
            row = wanted[0].row
            widened = key[1].component is not None and wanted[0].id.component is None and key[1].step is None
            self._first_state.setdefault(key, row.state + ", so all its components went" * widened)
            others = matching.without(wanted, own)
            if others != wanted:
                self._own_job[key] = [part.id for part in wanted if part not in others]
            if self._options.dry_run:
                self._set(ledger, key, Outcome.PLANNED, f"is {row.state}", row.name)
            elif not others:
                self._set(ledger, key, Outcome.REQUESTED, "this reap runs in it, so it is cancelled last", row.name)
            else:
                due[key] = self._due(ledger, key, everything, others, held)
        self._cancel(ledger, cluster, {key: parts for key, parts in due.items() if parts})
        self._name_strangers(ledger, cluster, missing)
        fates = {part.row.number: Outcome.SPARED for parts in spared.values() for part in parts}
        return fates | {part.row.number: self._fate(key) for key, parts in rows.items() for part in parts}

    def _set_absent(self, ledger: Ledger, key: Key, spared: Sequence[Part], objections: Sequence[str]) -> None:
        self._own_job.pop(key, None)
        if key in self._attempts:
            self._set(
                ledger, key, Outcome.ENDED, f"was {self._first_state[key]}" + "; its spared part stays" * bool(spared)
            )
        elif spared:
            self._set(ledger, key, Outcome.SPARED, f"is {spared[0].row.state}", spared[0].row.name)
        elif objections:
            self._set(ledger, key, Outcome.NOT_OURS, objections[0])
        elif key not in self.items or self.items[key].outcome is not Outcome.NOT_OURS:
            self._set(ledger, key, Outcome.GONE, "not in the queue")

    def _due(
        self, ledger: Ledger, key: Key, everything: list[Part], present: list[Part], held: Sequence[Part]
    ) -> list[Part]:
        # A job that is being requeued shows as COMPLETING too, and comes back unless it has been cancelled.
        active = [part for part in present if part.row.state not in _LEAVING or key not in self._attempts]
        row = (active or present)[0].row
        out_of_tries = self._attempts[key] >= self._options.slurm_tries
        if self._options.no_wait and (key in self._cancelled or not active):
            self._set(ledger, key, Outcome.REQUESTED, f"was {self._first_state[key]}", row.name)
        elif active and out_of_tries and key in self._errors:
            self._set(ledger, key, Outcome.UNKNOWN, f"still {row.state}: {self._errors[key]}", row.name)
        else:
            self._set(
                ledger, key, Outcome.REMAINS, f"still {row.state}" + f" on {row.nodes}" * bool(row.nodes), row.name
            )
            self.waiting = True
            if active and not out_of_tries:
                leaving = [part for part in present if part not in active]
                ready = matching.without(active, held)
                whole = [part for part in everything if part not in leaving]
                return matching.to_cancel(key[1], whole, ready)
        return []

    def _cancel(self, ledger: Ledger, cluster: str, due: dict[Key, list[Part]]) -> None:
        self._attempts.update(due.keys())
        error = ""
        for wave in matching.waves(part for parts in due.values() for part in parts):
            # A failed wave is tried again before its parents go, but not for ever: the parents hold the nodes.
            if error and max(self._attempts[key] for key in due) < self._options.slurm_tries:
                break
            try:
                self._access.once(lambda slurm, by, wave=wave: slurm.cancel(wave, cluster, by))  # type: ignore[misc]
            except SlurmError as failure:
                error = text.masked(str(failure))
        for key in due:
            if error:
                self._errors[key] = error
                self._set(ledger, key, Outcome.UNKNOWN, f"cannot cancel it: {error}")
            else:
                self._errors.pop(key, None)
                self._cancelled.add(key)

    def _name_strangers(self, ledger: Ledger, cluster: str, missing: Sequence[Key]) -> None:
        """A job that is not among its user's is not the run's either way, so this only makes the report exact."""
        if 0 < len(missing) <= _MOST_OWNERS_ASKED:
            try:
                numbers = {job.number for _, job in missing}
                owners = self._access.once(lambda slurm, by: slurm.owners(numbers, cluster, by), 5)
            except SlurmError:
                return
            for uid, job in missing:
                if owners.get(job.number, uid) != uid:
                    self._set(ledger, (uid, job), Outcome.NOT_OURS, "it is another user's job")

    def _fate(self, key: Key) -> Outcome:
        return Outcome.GONE if key in self._cancelled and key not in self._own_job else self.items[key].outcome

    def _set(self, ledger: Ledger, key: Key, outcome: Outcome, detail: str, name: str | None = None) -> None:
        known = self.items.get(key)
        if known and known.outcome is not Outcome.UNTRACKED and (name is None or known.name):
            self.items[key] = known._replace(outcome=outcome, detail=detail)
            return
        want = self._wants[key]
        test = ledger.test_name(want.run, want.label)
        name = _shown(name or "")
        self.items[key] = Item(
            ItemKind.JOB, str(key[1]), outcome, want.evidence, want.run.id, "", name, "", detail, test
        )

    def label_of(self, key: Key) -> int:
        return self._wants[key].label

    def cancel_own_job(self) -> bool:
        """The very last step, since it ends this process too."""
        own = [] if self._options.dry_run else [job for jobs in self._own_job.values() for job in jobs]
        try:
            if own:
                self._access.ask("", lambda slurm, by: slurm.cancel(own, "", by))
        except SlurmError as error:
            warn(f"cannot cancel job {own[0]}, which this reap runs in: {error}")
            return False
        return True


@functools.lru_cache(256)
def _shown(name: str) -> str:
    return text.shortened(text.masked(name), 80)


def _rows_of(numbers: Collection[str], queue: Queue) -> list[Part]:
    """An allocation's own row, or all components when it is heterogeneous."""
    rows = [part.row for number in numbers if number.isdecimal() for part in queue.parts(JobId(int(number)))]
    exact = [row for row in rows if str(row.number) in numbers]
    return [part for row in exact for part in queue.parts(JobId(row.leader) if row.leader else row.id)]
