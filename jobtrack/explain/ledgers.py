"""The ledgers in which `who` looks for some users' runs."""

import os
from collections.abc import Collection
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.explain import holders
from jobtrack.explain.holders import Owner
from jobtrack.kinds.interface import Request, Scene
from jobtrack.ledger import state_dirs
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users
from jobtrack.results import Caller

LOOK_TIMEOUT = 20.0


class _Source(NamedTuple):
    scene: Scene
    state_dir: StateDir | None = None


class Ledgers:
    def __init__(self, uids: Collection[int], directories: Directories) -> None:
        self.view = Viewpoint()
        at_hand = _source(Ledger.read(directories, Deadline(LOOK_TIMEOUT)))
        # Of two that know a run, the later one counts.
        if self.view.uid == 0:
            self._sources = [at_hand, *_read_as_their_users(uids, directories)]
        else:
            self._sources = [*_readable(set(uids) - {self.view.uid}), at_hand]
        self._owners: dict[Run, Owner] = {}

    @property
    def scenes(self) -> list[Scene]:
        return [source.scene for source in self._sources]

    def request(self) -> Request:
        options = Options(dry_run=True, shared_daemons=settings.shared_daemons())
        return Request(Caller.REAP, options, self.view, Deadline(LOOK_TIMEOUT))

    def owner(self, run: Run) -> Owner:
        if run not in self._owners:
            source = next(source for source in self._sources[::-1] if run.key in source.scene.ledger.runs)
            self._owners[run] = holders.owner(run, source.scene.ledger, source.state_dir, self.view)
        return self._owners[run]


def _source(ledger: Ledger, state_dir: StateDir | None = None) -> _Source:
    return _Source(Scene(list(ledger.runs.values()), ledger), state_dir)


def _read_as_their_users(uids: Collection[int], directories: Directories) -> list[_Source]:
    found = state_dirs.find(Deadline(LOOK_TIMEOUT), only=set(uids)).state_dirs
    others = (one for one in found if one.user.uid or one.path != os.path.realpath(directories.state))
    return [_source(one.read(Deadline(LOOK_TIMEOUT)), one) for one in others]


def _readable(uids: Collection[int]) -> list[_Source]:
    homes = filter(None, (users.with_id(uid).home for uid in sorted(uids)))
    places = (Directories(None, settings.state_dir_under(home)) for home in homes)
    return [_source(Ledger.read(place, Deadline(LOOK_TIMEOUT))) for place in places]
