"""The runs that a reap has taken, kept up to date with a ledger that may still grow."""

from collections import defaultdict
from collections.abc import Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.kinds.interface import Request
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.reap.choose import Choice


class TakenRuns:
    def __init__(self, choice: Choice, request: Request) -> None:
        self.ledger = choice.ledger
        self.runs = list(choice.taken)
        self._request = request
        self.takes_latecomers = choice.whole_directory

    def what_to_look_for(self) -> dict[tuple[int, str], object]:
        """It changes when a run records more, gets its lost first record back, or has a daemon left by another reap."""
        return {run.key: (run.things_recorded, run.opened, len(run.daemons)) for run in self.runs}

    def read_again(self, deadline: Deadline) -> None:
        ledger = self.ledger.again(deadline)
        if ledger is not self.ledger:
            self.runs = ledger.with_nested([*self.runs, *self._latecomers(ledger)])
            self.ledger = ledger

    def _latecomers(self, ledger: Ledger) -> list[Run]:
        """The rootless run and the bare lines that a submitter added while it was being ended."""
        if not self.takes_latecomers:
            return []
        view = self._request.view
        new = [run for key, run in ledger.runs.items() if key not in self.ledger.runs]
        rootless = [run for run in new if run.is_rootless and view.may_act_on(run)]
        return [run for run in rootless if view.in_this_job(run) or (run.in_output and not run.ci)]

    def record(self, entries: Sequence[Entry], in_output_too: bool) -> None:
        """A dry run keeps the records to itself."""
        added = defaultdict(list)
        for run, record in entries:
            added[run.key].append(record)
        self.runs = [run.plus(added[run.key]) if run.key in added else run for run in self.runs]
        if not self._request.options.dry_run:
            write = updates.add if in_output_too else updates.add_to_state
            write(self.ledger, entries, self._request.deadline)
