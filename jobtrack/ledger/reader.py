"""Merges the files of both directories into runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.text import masked
from jobtrack.ledger import files, records, snapshot
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Content, Job, Opened
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.snapshot import File, Snapshot
from jobtrack.linux import label
from jobtrack.linux.place import Place, hostname
from jobtrack.results import ItemKind, Problem

if TYPE_CHECKING:
    from jobtrack.slurm.ids import JobId

_MOST_LINES_NAMED = 100


class Ledger:
    def __init__(self, directories: Directories, taken: Snapshot, parsed: dict[bytes, Content] | None = None) -> None:
        self.directories = directories
        self.snapshot = taken
        # What could not be read. One that names a run matters only when that run is taken.
        self.problems: list[Problem] = []
        self.runs: dict[tuple[int, str], Run] = {}
        self.pid_file: tuple[int, File] | None = None
        self._parsed: dict[bytes, Content] = {}
        self._merge_journals(parsed or {})
        if taken.output.files:
            self._read_plain_files()

    @classmethod
    def read(cls, directories: Directories, deadline: Deadline) -> "Ledger":
        return cls(directories, snapshot.take(directories, deadline))

    def again(self, deadline: Deadline) -> "Ledger":
        taken = snapshot.take(self.directories, deadline, self.snapshot)
        return self if taken == self.snapshot else Ledger(self.directories, taken, self._parsed)

    def _merge_journals(self, parsed_before: dict[bytes, Content]) -> None:
        copies: dict[tuple[int, str], list[File]] = defaultdict(list)
        for file in (*self.snapshot.state.files, *self.snapshot.output.files):
            if file.error:
                self._problem(file, f"cannot be read: {file.error}")
            elif file.run_id:
                copies[file.uid, file.run_id].append(file)
                if file.data not in self._parsed:
                    self._parsed[file.data] = parsed_before.get(file.data) or records.from_lines(file.data)
        for (uid, run_id), journals in copies.items():
            self.runs[uid, run_id] = self._run_of(journals)
            self._name_bad_lines(journals)

    def _run_of(self, journals: list[File]) -> Run:
        contents = [self._parsed[data] for data in {file.data for file in journals}]
        found = [record for content in contents for record in content.records]
        output = self.directories.output
        lies_in_output = any(file.path.startswith(f"{self.directories.output_journals}/") for file in journals)
        names_output = any(isinstance(record, Opened) and record.output == output for record in found)
        first = journals[0]
        return Run(
            first.run_id,
            first.uid,
            found,
            in_output=output is not None and (lies_in_output or names_output),
            host=first.name.partition(".")[2].rsplit(".", 2)[0],  # Of RUN.HOST.UID.jsonl.
            has_newer_lines=any(line.newer for content in contents for line in content.bad_lines),
        )

    def _name_bad_lines(self, journals: list[File]) -> None:
        whole_copies = [file for file in journals if not self._parsed[file.data].bad_lines]
        for file in journals:
            for line in self._parsed[file.data].bad_lines[:_MOST_LINES_NAMED]:
                if line.newer:
                    self._problem(file, "is in a newer format: upgrade jobtrack", line.number, file.run_id)
                elif not any(line.text in copy.data for copy in whole_copies):
                    self._problem(file, "is torn or damaged, and no other copy has it", line.number, file.run_id)

    def _read_plain_files(self) -> None:
        from jobtrack.ledger import plain_files

        known = [run for run in self.runs.values() if run.in_output]
        for file in self.snapshot.output.files:
            if file.name == files.JOBS_FILE and not file.error:
                self._add_bare_jobs(file, *plain_files.read_jobs(file.data), known)
            elif file.name == files.PID_FILE and not file.error:
                try:
                    pid = plain_files.read_pid(file.data)
                except WrongCall as error:
                    self._problem(file, f"is not used: {error}")
                    continue
                if pid and not any(run.root and run.root.pid == pid and run.uid == file.uid for run in known):
                    self.pid_file = pid, file

    def _add_bare_jobs(
        self, file: File, found: "list[JobId]", refused: list[tuple[int, str]], known: list[Run]
    ) -> None:
        for number, reason in refused[:_MOST_LINES_NAMED]:
            self._problem(file, f"is not understood: {masked(reason)}", number)
        if len(refused) > _MOST_LINES_NAMED:
            self._problem(file, f"has {len(refused) - _MOST_LINES_NAMED} more lines that are not understood")
        jobs = [job for run in known for job in run.all(Job)]
        journalled = {text for job in jobs for text in (job.id, f"{job.id};{job.cluster}")}
        bare = [Job(file.changed, str(job.local), job.cluster) for job in found if str(job) not in journalled]
        if bare:
            opened = Opened(file.changed, Place(hostname()))
            run = Run(files.JOBS_FILE, file.uid, [opened, *bare], origin=Origin.JOBS_FILE, in_output=True)
            self.runs[run.key] = run

    def _problem(self, file: File, what: str, line: int = 0, run_id: str = "") -> None:
        kind = ItemKind.JOB if file.name == files.JOBS_FILE else ItemKind.PROCESS
        where = f"{file.path}:{line}" if line else file.path
        detail = f"line {line} {what}" if line else what
        self.problems.append(Problem(where, detail, run_id, kind))

    @cached_property
    def _nested(self) -> dict[tuple[int, str], list[Run]]:
        nested = defaultdict(list)
        for run in self.runs.values():
            for parent in {run.opened.parent, run.family} - {"", run.id}:
                nested[run.uid, parent].append(run)
            for adopted in run.adopted:
                if child := self.runs.get((run.uid, adopted)):
                    nested[run.key].append(child)
        return nested

    def problems_of_unidentified(self, uid: int) -> list[Problem]:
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
            names = known.scopes.get(label.fixture_part(value)), known.scopes.get(label.test_part(value))
            if any(names):
                return " of ".join(filter(None, names))
        return ""
