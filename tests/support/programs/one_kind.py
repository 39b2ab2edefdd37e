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
from jobtrack.reap.lane import Lane
from jobtrack.rules import selection
from jobtrack.table import ROWS

deadline, view, row = Deadline(120), Viewpoint(), ROWS[sys.argv[1]]
request = Request(selection.REAP, settings.options(dry_run="--dry-run" in sys.argv), view, deadline)
lane = None


def described(item):
    return {"kind": item.kind, "id": item.id, "outcome": item.outcome, "evidence": item.evidence, "run": item.run}


def refuse(entries):
    raise AssertionError("a look has written to the ledger")


for command in map(str.strip, sys.stdin):
    answer = None
    if command == "look":
        ledger = Ledger.read(Directories.from_settings(), deadline)
        scene = Scene([run for run in ledger.runs.values() if view.in_this_job(run)], ledger)
        if not lane:
            lane = Lane(row, request)
            lane.kind = next(iter(row.places(scene, request).values()))()
        look = lane.kind.look(scene._replace(record=refuse), deadline)
        lane.take(look, scene)
        answer = {
            "things": [described(thing.item) | {"is_due": scene.is_due(thing)} for thing in lane.things],
            "again": look.again,
            "concerned": [run.id for run in scene.runs if row.concerns(run, view)],
        }
    elif command == "end":
        lane.ending(list(filter(scene.is_due, lane.things)), scene, deadline)()
    elif command == "confirm":
        answer = [described(item) for item in lane.kind.confirm(lane.things, scene, deadline).items]
    print(json.dumps(answer), flush=True)
