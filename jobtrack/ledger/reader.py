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
from jobtrack.ledger.records import BadLine, Job, Members, Opened, Record
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.snapshot import File, Snapshot
from jobtrack.linux import label
from jobtrack.linux.place import Place, hostname
from jobtrack.results import ItemKind, Problem

if TYPE_CHECKING:
    from jobtrack.slurm.ids import JobId

_MOST_LINES_NAMED = 100
_Parsed = tuple[list[Record], list[BadLine]]


class Ledger:
    def __init__(self, directories: Directories, taken: Snapshot, parsed: dict[bytes, _Parsed] | None = None) -> None:
        self.directories = directories
        self.snapshot = taken
        # What could not be read. One that names a run matters only when that run is taken.
        self.problems: list[Problem] = []
        self.runs: dict[tuple[int, str], Run] = {}
        self.pid_file: tuple[int, File] | None = None
        self._parsed: dict[bytes, _Parsed] = {}
        self._merge_journals(parsed or {})
        if taken.output.files:
            self._read_plain_files()

    @classmethod
    def read(cls, directories: Directories, deadline: Deadline) -> "Ledger":
        return cls(directories, snapshot.take(directories, deadline))

    def again(self, deadline: Deadline) -> "Ledger":
        taken = snapshot.take(self.directories, deadline, self.snapshot)
        return self if taken == self.snapshot else Ledger(self.directories, taken, self._parsed)

    def _merge_journals(self, parsed: dict[bytes, _Parsed]) -> None:
        copies: dict[tuple[int, str], list[File]] = defaultdict(list)
        for file in (*self.snapshot.state.files, *self.snapshot.output.files):
            run_id = file.name.partition(".")[0] if file.name.endswith(".jsonl") else ""
            if file.error:
                self._problem(file, f"cannot be read: {file.error}")
            elif run_id:
                copies[file.uid, run_id].append(file)
                if file.data not in self._parsed:
                    self._parsed[file.data] = parsed.get(file.data) or records.from_lines(file.data)
        for (uid, run_id), journals in copies.items():
            found = [record for data in {file.data for file in journals} for record in self._parsed[data][0]]
            in_output = self.directories.output is not None and (
                any(file.path.startswith(f"{self.directories.output_journals}/") for file in journals)
                or any(isinstance(record, Opened) and record.output == self.directories.output for record in found)
            )
            host = journals[0].name.partition(".")[2].rsplit(".", 2)[0]
            newer = any(line.newer for file in journals for line in self._parsed[file.data][1])
            self.runs[uid, run_id] = Run(run_id, uid, found, in_output=in_output, host=host, has_newer_lines=newer)
            self._name_bad_lines(run_id, journals)

    def _name_bad_lines(self, run_id: str, journals: list[File]) -> None:
        for file in journals:
            for line in self._parsed[file.data][1][:_MOST_LINES_NAMED]:
                if line.newer:
                    self._problem(file, "is in a newer format: upgrade jobtrack", line.number, run_id)
                elif not any(self._has_whole(other, line) for other in journals if other is not file):
                    self._problem(file, "is torn or damaged, and no other copy has it", line.number, run_id)

    def _has_whole(self, file: File, torn: BadLine) -> bool:
        return torn.text in file.data and not self._parsed[file.data][1]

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
        if bare := [Job(file.changed, str(one.local), one.cluster) for one in found if str(one) not in journalled]:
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
            for adopted in (run_id for members in run.all(Members) for run_id in members.runs):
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
        """Empty where it cannot be known."""
        if value:
            adopters = (other for other in self.runs.values() if any(run.id in one.runs for one in other.all(Members)))
            for known in chain(self.lineage(run), adopters):
                test, fixture = known.scopes.get(label.test_part(value)), known.scopes.get(label.fixture_part(value))
                if test or fixture:
                    return " of ".join(filter(None, (fixture, test)))
        return ""
