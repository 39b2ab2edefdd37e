"""`reap --port` and `reap --gpu`. Holding either proves nothing, so only an abandoned run is taken without a yes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import click

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.cli import questions
from jobtrack.cli.targets import Targets
from jobtrack.explain import holder_report
from jobtrack.explain.holders import Holder, Standing, is_in_reach, standing_of
from jobtrack.explain.who import Resource
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import procfs
from jobtrack.linux.mark import short
from jobtrack.reap import choose, unrecorded_runs
from jobtrack.report import shown, words


def of(port: int | None, gpu: int | None, directories: Directories, options: Options, *, yes: bool) -> Targets:
    resource = Resource(port, gpu)
    view, answer = Viewpoint(), resource.holders(directories)
    in_reach = [holder for holder in answer.holders if is_in_reach(holder)]
    taken = [holder for holder in in_reach if standing_of(holder) is Standing.ABANDONED_RUN]
    undecided = [holder for holder in in_reach if standing_of(holder) in (Standing.LIVE_RUN, Standing.LONE)]
    if undecided:
        questions.tell(described(undecided))
        may_ask = questions.can_ask() and not view.ci and not options.dry_run
        if yes or (may_ask and click.confirm("End these, each with its whole run or its tree?", err=True)):
            taken, undecided = [*taken, *undecided], []
    targets = _targets(taken, Ledger.read(directories, Deadline(options.deadline)), view)
    return targets._replace(complete=partial(holder_report.complete, resource, directories, answer, taken, undecided))


def described(holders: Sequence[Holder]) -> Iterator[str]:
    for holder in holders:
        held = (words.gpus(holder.gpus), *(f"port {port}" for port in holder.ports))
        command = shown.command(holder.command, holder.full_command)
        yield text.columns(f"pid {holder.id}", command, *held, holder.test and f"from {holder.test}")
        if holder.owner:
            remark = "" if holder.goes_with_run else f"its reap leaves this process: {holder.detail}"
            yield "  " + text.columns(questions.about_run(holder.owner.summary), remark)
        else:
            title = f"run {short(holder.run)}, whose ledger is not in reach" if holder.run else "not tracked"
            yield "  " + text.columns(
                title, questions.whose(holder.user, holder.ci, holder_report.state_without_ledger(holder))
            )


def _targets(holders: Sequence[Holder], ledger: Ledger, view: Viewpoint) -> Targets:
    own: list[Run] = []
    of_users = defaultdict(list)
    for holder in holders:
        owner = holder.owner if holder.goes_with_run else None
        if owner and owner.state_dir and view.uid == 0:
            of_users[owner.state_dir].append(holder.run)
        elif owner:
            own += filter(None, [ledger.runs.get((owner.uid, holder.run))])
        elif procfs.living(holder.process):  # Its PID may have been reused while the question stood.
            own.append(unrecorded_runs.from_named_pid(int(holder.id), view))
    return Targets(choose.exactly(ledger, view, own), of_users)
