"""one_kind.py KIND [--dry-run]: opens one kind for this CI job's runs, with no driver and no other kind.

It takes the commands look, end and confirm on standard input, and answers each with a line of JSON.
"""

import json
import sys

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.reap.interface import Request, Scene
from jobtrack.rules import selection
from jobtrack.table import KINDS

deadline, view = Deadline(120), Viewpoint()
request = Request(selection.REAP, settings.options(dry_run="--dry-run" in sys.argv), view, deadline)
(row,) = [row for row in KINDS if row.name == sys.argv[1]]
kind = row.open(request)


def described(item):
    return {"kind": item.kind, "id": item.id, "outcome": item.outcome, "evidence": item.evidence, "run": item.run}


for command in map(str.strip, sys.stdin):
    answer = None
    if command == "look":
        ledger = Ledger.read(Directories.from_settings(), deadline)
        scene = Scene([run for run in ledger.runs.values() if view.in_this_job(run)], ledger)
        look = kind.look(scene, deadline)
        answer = {
            "things": [described(thing.item) | {"state": thing.state.name} for thing in look.things],
            "again": look.again,
            "concerned": [run.id for run in scene.runs if row.concerns(run, view)],
        }
    elif command == "end":
        kind.end([thing for thing in look.things if scene.may_end_now(thing)], deadline)
    elif command == "confirm":
        answer = [described(item) for item in kind.confirm(scene, deadline).items]
    print(json.dumps(answer), flush=True)
