"""`--jobtrack-reap`: ends the leaks of a test or a fixture while its run goes on, and writes that down."""

import gc
import multiprocessing
import os
from collections.abc import Sequence
from multiprocessing.pool import Pool
from typing import Any

from jobtrack.base import clock, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.history import writing
from jobtrack.kinds.ssh.record import host_of
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Leaked, Spared, stored_item
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Identity
from jobtrack.pytest_support.leaks import Leak
from jobtrack.reap import choose, steps
from jobtrack.record.runs import Recorded
from jobtrack.report import item_lines, words
from jobtrack.results import ALARMING, Item, ItemKind, Named, Outcome, Report, RunEnd
from jobtrack.rules import selection


def end(recorded: Recorded, leaks: Sequence[Leak], staying: Sequence[Identity]) -> list[Leak]:
    """Returns each leak with its fate, and one more for all else that is still open, such as GPU memory."""
    try:
        _give_up_pools({leak.process.pid for leak in leaks if leak.process})
        items = _reap(recorded, [leak.named for leak in leaks if leak.named], staying)
    except Exception as error:  # Else nobody would hear of these leaks.
        return [leak._replace(fate=f"UNKNOWN: {cause(error)}", is_stuck=True) for leak in leaks]
    by_name = {(item.kind, item.id, item.via): item for item in items}
    with_fates = [_with_fate(leak, by_name) for leak in leaks]
    still_open = (item for item in by_name.values() if item.outcome in ALARMING)
    return [*with_fates, *(_as_leak(item, leaks[0].label) for item in still_open)]


def _give_up_pools(pids: set[int]) -> None:
    """A Pool of this pytest would replace its dead workers, and in the end wait for ever for a lock that one has held.

    Its own `terminate` would end the workers too, with no permit and no time limit. So that step is cancelled first.
    """
    may_have_one = any(child.pid in pids for child in multiprocessing.active_children())
    pools: list[Any] = [one for one in gc.get_objects() if issubclass(type(one), Pool)] if may_have_one else []
    for pool in (pool for pool in pools if any(getattr(worker, "pid", 0) in pids for worker in pool._pool)):
        pool._terminate.cancel()
        for part in (pool, pool._worker_handler, pool._task_handler, pool._result_handler):
            part._state = "TERMINATE"


def _reap(recorded: Recorded, named: Sequence[Named], staying: Sequence[Identity]) -> list[Item]:
    options = settings.options()
    deadline = Deadline(options.deadline)
    ledger = Ledger.read(recorded.journal.directories, deadline, Viewpoint(own_runs=[recorded.run_id]))
    # These are spared for this reap only, and so are not written down.
    spares = [Spared(clock.now(), ItemKind.PROCESS, process=process) for process in staying]
    choice = choose.exactly(ledger, [Run(recorded.run_id, os.geteuid(), [recorded.opened, *spares])])
    hosts = [
        Named(ItemKind.HOST, host_of(one.via), via=one.via) for one in named if one.via and one.kind != ItemKind.JOB
    ]
    items = steps.reap_leaks(choice, [*named, *hosts], options, deadline)
    run = choice.taken[0]
    if news := tuple(item._replace(run=run.id) for item in items if item.outcome in (Outcome.ENDED, *ALARMING)):
        recorded.journal.add(Leaked(clock.now(), tuple(map(stored_item, news))))
        report = Report((ledger.lives.summary(run)._replace(ending=RunEnd.EXITED),), news)
        writing.add([run], report, selection.BETWEEN_TESTS, ledger, deadline)
    return items


def _with_fate(leak: Leak, by_name: dict[tuple[str, str, str], Item]) -> Leak:
    """It takes the leak's item out."""
    if not leak.named:
        return leak
    if item := by_name.pop((leak.named.kind, leak.named.id, leak.named.via), None):
        return leak._replace(fate=_fate_of(item), is_stuck=item.outcome in ALARMING)
    if procfs.living(leak.process):
        return leak._replace(fate="REMAINS: nothing proves that it is the run's", is_stuck=True)
    return leak._replace(fate="no longer found")


def _as_leak(item: Item, label: int) -> Leak:
    line = text.columns(words.subject(item), item.command, "" if item.memory is None else text.size(item.memory))
    return Leak(label, line, line, (), fate=_fate_of(item), is_stuck=True)


def _fate_of(item: Item) -> str:
    verb = item_lines.verb_of(item_lines.Listed(item))
    return verb if item.outcome is Outcome.ENDED or not item.detail else f"{verb}: {item.detail}"
