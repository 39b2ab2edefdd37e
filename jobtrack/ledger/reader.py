"""Merges the files of both directories into runs."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain
from operator import attrgetter

from jobtrack import ci
from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.groups import grouped
from jobtrack.base.text import masked, shortened
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.ledger import files, plain_files, records, snapshot
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.lives import Lives
from jobtrack.ledger.living import LivingProcesses
from jobtrack.ledger.plain_files import JobList
from jobtrack.ledger.records import BadLine, Content, Job, Opened, Reaped, Record
from jobtrack.ledger.run import Condition, Origin, Run, id_without_root
from jobtrack.ledger.snapshot import File, Snapshot
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import label, mark
from jobtrack.linux.place import Place, hostname
from jobtrack.results import Item, ItemKind, unchecked

_MOST_LINES_NAMED = 100


class Ledger:
    def __init__(
        self,
        directories: Directories,
        taken: Snapshot,
        view: Viewpoint | None = None,
        before: "Ledger | None" = None,
    ) -> None:
        self.view = view or Viewpoint()
        self.directories = directories
        self.snapshot = taken
        # What could not be read. One that names a run matters only when that run is taken.
        self.problems: list[Item] = []
        self.runs: dict[tuple[int, str], Run] = {}
        self.pid_file: tuple[int, File] | None = None
        self.living = LivingProcesses()
        self.lives = Lives(self)
        self._files = (*taken.state.files, *taken.output.files)
        # By a journal's text. A reap reads the ledger many times, and most journals do not change.
        known = before._parsed if before else {}
        texts = {file.data for file in self._files if file.run_id}
        self._parsed: dict[bytes, Content] = {text: known.get(text) or records.from_lines(text) for text in texts}
        self._unreadable = {file.run_id for file in self._files if file.error}
        self._merge_journals()
        self._read_plain_files()

    @classmethod
    def read(cls, directories: Directories, deadline: Deadline, view: Viewpoint | None = None) -> "Ledger":
        with log.timed(f"read the ledger in {' and '.join(filter(None, (directories.state, directories.output)))}"):
            return cls(directories, snapshot.take(directories, deadline), view)

    def again(self, deadline: Deadline) -> "Ledger":
        with log.timed("read the ledger again"):
            taken = snapshot.take(self.directories, deadline, self.snapshot)
        return self if taken == self.snapshot else Ledger(self.directories, taken, self.view, self)

    def _records_in(self, journals: Iterable[File]) -> list[Record]:
        texts = dict.fromkeys(file.data for file in journals)
        return [record for text in texts for record in self._parsed[text].records]

    def _merge_journals(self) -> None:
        for file in self._files:
            if file.error:
                self._problem(file, f"cannot be read: {file.error}")
        readable = (file for file in self._files if file.run_id and not file.error)
        own_jobs_files = (file for file in self.snapshot.state.files if file.name == files.JOBS_FILE)
        jobs_files = {os.path.basename(file.folder): file for file in own_jobs_files}
        for (uid, run_id), journals in grouped(readable, attrgetter("uid", "run_id")).items():
            self.runs[uid, run_id] = self._run_of(journals, jobs_files.get(run_id))

    def _run_of(self, journals: list[File], own_jobs_file: File | None) -> Run:
        first, output = journals[0], self.directories.output
        trusted = self._records_in(file for file in journals if file.squashed_to is None)
        squashed = self._records_in(file for file in journals if file.squashed_to is not None)
        found = [*trusted, *snapshot.usable_of_squashed(squashed, first.run_id, trusted)]
        openings = [record for record in found if isinstance(record, Opened)]
        lies_in_output = any(file.folder == self.directories.output_journals for file in journals)
        names_output = any(opening.output == output for opening in openings)
        has_root = any(opening.root for opening in openings)
        has_no_root = not has_root and any(_opens_run_without_root(opening, first) for opening in openings)
        condition = self._condition_of(journals, found, is_named=has_root or has_no_root)
        if snapshot.has_hidden_jobs(squashed, trusted):
            condition = condition._replace(has_lost_records=True)
        if own_jobs_file and own_jobs_file.uid == first.uid:
            # A run's own jobs.txt in the state directory is one more copy of its job records.
            listed = self._jobs_in(own_jobs_file, first.run_id)
            found += _bare_jobs(own_jobs_file, listed, [record for record in found if isinstance(record, Job)])
        return Run(
            first.run_id,
            first.uid,
            found,
            in_output=output is not None and (lies_in_output or names_output),
            has_no_root=has_no_root,
            condition=condition,
            presumed=None if has_root or has_no_root else self._presumed_opening(journals, openings, condition),
        )

    def _condition_of(self, journals: list[File], found: list[Record], *, is_named: bool) -> Condition:
        """Also names the lines that cannot be read. A torn one is named until a reap has reported it."""
        bad = [(file, line) for file in journals for line in self._parsed[file.data].bad_lines]
        is_other_text = len(bad) > records.MOST_BAD_LINES  # Then they are no pieces of records.
        whole_copies = [] if is_other_text else [file for file in journals if not self._parsed[file.data].bad_lines]
        newer = [(file, line) for file, line in bad if line.newer]
        pieces = [(file, line) for file, line in bad if not line.newer]
        torn = [(file, line) for file, line in pieces if not any(line.text in copy.data for copy in whole_copies)]
        torn_lines = len({line.text for _, line in torn})
        for file, line in _lines_to_name(newer):
            self._problem(file, "is in a newer format: upgrade jobtrack", line.number, file.run_id)
        if not any(isinstance(record, Reaped) and record.torn >= torn_lines for record in found):
            for file, line in _lines_to_name(torn):
                self._problem(file, "is torn or damaged, and no other copy has it", line.number, file.run_id)
        lost_a_job = any(file.name.endswith(files.LOST) for file in journals)
        lost_its_start = not is_named and not newer and not all(map(self._begins_with_opening, journals))
        return Condition(bool(newer), torn_lines, lost_a_job or lost_its_start)

    def _begins_with_opening(self, journal: File) -> bool:
        return any(isinstance(first, Opened) for first in self._parsed[journal.data].records[:1])

    def _presumed_opening(self, journals: list[File], openings: list[Opened], condition: Condition) -> Opened:
        """Whoever joined the run has written down where they were. Else the file's name gives at least the host."""
        host, _ = journals[0].host_and_user
        last_change = max(file.changed for file in journals)
        known = min(openings, key=lambda opening: opening.time, default=Opened(last_change, Place(host)))
        return known if condition.has_newer_lines else self.living.opening_of(journals[0].run_id, known)

    @cached_property
    def _spare_lists(self) -> list[tuple[File, JobList]]:
        lists = (file for file in self._files if file.name == files.SPARED_FILE)
        return [(file, plain_files.read_jobs(file.data)) for file in lists]

    @cached_property
    def plainly_spared(self) -> list[tuple[int, JobId, float]]:
        """The jobs in either spared.txt, with the user who owns the file, and the time."""
        return [
            (file.uid, job, plain_files.time_of_spare(comment, file.changed))
            for file, listed in self._spare_lists
            for job, comment in listed.jobs.items()
        ]

    def _read_plain_files(self) -> None:
        known = [run for run in self.runs.values() if run.in_output]
        for file in (file for file in self.snapshot.output.files if not file.run_id and not file.error):
            squashed = [journal for journal in self.snapshot.output.files if journal.squashed_to == file.uid]
            if file.name == files.JOBS_FILE:
                self._add_bare_jobs(file, known, squashed)
            elif file.name == files.PID_FILE and not squashed:
                try:
                    pid = plain_files.read_pid(file.data)
                except WrongCall as error:
                    self._problem(file, f"is not used: {error}")
                    continue
                if pid and not any(run.root and run.root.pid == pid and run.uid == file.uid for run in known):
                    self.pid_file = pid, file

    def _jobs_in(self, file: File, run_id: str = "") -> Collection[JobId]:
        listed = plain_files.read_jobs(file.data)
        if not run_id or not listed.is_whole:  # In a run's own copy the journal makes up for a torn line.
            self._name_refused(file, listed.refused, run_id)
        return listed.jobs

    def _name_refused(self, file: File, refused: list[tuple[int, str]], run_id: str = "") -> None:
        for number, reason in refused[:_MOST_LINES_NAMED]:
            self._problem(file, masked(reason), number, run_id)
        if len(refused) > _MOST_LINES_NAMED:
            self._problem(file, f"has {len(refused) - _MOST_LINES_NAMED} more lines that are not understood")

    def _add_bare_jobs(self, file: File, known: list[Run], squashed: list[File]) -> None:
        """`squashed` are root's journals that NFS has given to the owner of this file."""
        journalled = [job for run in known for job in run.all(Job)]
        journalled += [record for record in self._records_in(squashed) if isinstance(record, Job)]
        bare = _bare_jobs(file, self._jobs_in(file), journalled)
        if bare and squashed:
            listed = shortened(" ".join(job.id for job in bare), 60)
            self._problem(
                file, f"is not used, since NFS has given root's files here to another user. It lists {listed}"
            )
        elif bare and self._knows_what_is_spared():
            opened = Opened(file.changed, Place(hostname()))
            run = Run(files.JOBS_FILE, file.uid, [opened, *bare], origin=Origin.JOBS_FILE, in_output=True)
            self.runs[run.key] = run

    def _knows_what_is_spared(self) -> bool:
        unread = [(file, listed) for file, listed in self._spare_lists if not listed.is_whole]
        for file, listed in unread:
            self._name_refused(file, listed.refused)
            self._problem(file, "may spare any job, so the lines of jobs.txt that no journal knows are left")
        return not unread

    def _problem(self, file: File, what: str, line: int = 0, run_id: str = "") -> None:
        kind = ItemKind.JOB if file.name in (files.JOBS_FILE, files.SPARED_FILE) else ItemKind.PROCESS
        where = f"{file.path}:{line}" if line else file.path
        detail = f"line {line} {what}" if line else what
        self.problems.append(unchecked(where, detail, run_id, kind))

    @cached_property
    def _nested(self) -> dict[tuple[int, str], list[Run]]:
        nested = defaultdict(list)
        for run in self.runs.values():
            for parent in {run.opened.parent, run.family} - {"", run.id}:
                nested[run.uid, parent].append(run)
            for adopted in run.adopted:
                child = self.runs.get((run.uid, adopted))
                if child and not ci.different_jobs(child.ci, run.ci):
                    nested[run.key].append(child)
        return nested

    @cached_property
    def _by_id(self) -> dict[str, Run]:
        return {run.id: run for run in self.runs.values()}

    def named(self, run_id: str) -> Run | None:
        """The run that a mark names, else the outermost one around it."""
        return self._by_id.get(run_id) or self._by_id.get(mark.outermost(run_id))

    def owners_of(self, kind: str, matches: Callable[[str], bool]) -> list[Run]:
        """The runs with an `Owns` record of this kind whose ID matches."""
        return [run for run in self.runs.values() if any(matches(owns.id) for owns in run.owned(kind))]

    def may_hide_more_of(self, run: Run) -> bool:
        """Whether a copy of its journal could not be read."""
        return self.snapshot.state.hung or self.snapshot.output.hung or run.id in self._unreadable

    def problems_of_unidentified(self, uid: int) -> list[Item]:
        """They concern whoever looks for this user's runs by their CI job, their directory or their state."""
        unidentified = {run.id for run in self.runs.values() if run.is_unidentified and run.uid == uid}
        return [problem for problem in self.problems if problem.run in unidentified]

    def with_nested(self, runs: Iterable[Run]) -> list[Run]:
        """These runs as this ledger has them now, and all that are nested in them."""
        found: dict[tuple[int, str], Run] = {}
        waiting = list(runs)
        for run in waiting:
            if run.key not in found:
                current = self.runs.get(run.key, run)
                # What was read once stays known when a checkout erases it in the middle of a reap.
                found[run.key] = run if current is run else current.plus(run.records)
                waiting.extend(self._nested.get(run.key, ()))
        return list(found.values())

    def lineage(self, run: Run) -> Iterator[Run]:
        """The run, and those that it is nested in."""
        seen = set()
        current: Run | None = run
        while current and current.id not in seen:
            seen.add(current.id)
            yield current
            current = self.runs.get((run.uid, current.opened.parent)) or self.runs.get((run.uid, current.family))

    def test_name(self, run: Run, value: int) -> str:
        """What a label stands for. Empty where that cannot be known."""
        if not value:
            return ""
        adopters = (other for other in self.runs.values() if run.id in other.adopted)
        for known in chain(self.lineage(run), adopters):
            names = list(map(known.label_names.get, (label.fixture_part(value), label.test_part(value))))
            if any(names):
                return " of ".join(filter(None, names))
        return ""


def _lines_to_name(bad_lines: list[tuple[File, BadLine]]) -> list[tuple[File, BadLine]]:
    return bad_lines if len(bad_lines) <= _MOST_LINES_NAMED else bad_lines[: records.LINES_NAMED_OF_OTHER_TEXT]


def _opens_run_without_root(opening: Opened, journal: File) -> bool:
    """A record without a root may also be one by someone who joined a run whose own record is lost."""
    _, uid = journal.host_and_user
    if not uid.isdecimal():
        return False
    return journal.run_id == id_without_root(opening.ci, opening.output, opening.place.host, int(uid), opening.stage)


def _bare_jobs(jobs_file: File, listed: Iterable[JobId], journalled: list[Job]) -> list[Job]:
    bare = {str(job): job for job in listed}
    for record in journalled:
        bare.pop(record.id, None)
        bare.pop(f"{record.id};{record.cluster}", None)
    # `since` tells them from the IDs that somebody has named to record-job.
    when = jobs_file.changed
    return [Job(when, str(job.local), job.cluster, since=when) for job in bare.values()]
