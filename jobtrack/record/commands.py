"""Records a command that the reap is to run."""

import os
from collections.abc import Sequence

from jobtrack.base import settings, text
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import deferred
from jobtrack.ledger.deferred import CommandFiles, Deferred
from jobtrack.ledger.journal import Journal
from jobtrack.linux import place, search_path
from jobtrack.record import owning
from jobtrack.results import ItemKind


def defer(words: Sequence[str], journal: Journal) -> None:
    """Raises WrongCall for a command that no reap could run, and OSError when it cannot be written down."""
    if not words or any("\0" in word for word in words):
        raise WrongCall("the command is empty, or has a zero byte in it")
    if deferred.would_be_public(journal.directories):
        raise WrongCall("the state directory is inside the output directory, where a command would become public")
    if not os.path.isdir(directory := settings.working_directory()):
        raise WrongCall("the working directory has been deleted, and the command would run in it")
    command = Deferred(
        program=deferred.named(_program(words[0]), with_change=True),
        arguments=tuple(words[1:]),
        directory=deferred.named(directory),
        argument_files=tuple(deferred.named_in(words[1:], directory)),
        host=place.hostname(),
        home=os.path.expanduser("~"),
    )
    stored = CommandFiles.create(journal.directories, journal.run_id, command)
    if not journal.add(owning.record(ItemKind.COMMAND, stored.id)):
        os.unlink(stored.path)


def _program(name: str) -> str:
    """Links are kept, since a virtual environment's python and busybox go by the name that they are called by."""
    found = name if "/" in name else search_path.which(name)
    if found and search_path.is_command(found):
        return os.path.join(settings.working_directory(), found)
    if " " in name:
        raise WrongCall("the first word has a space in it, and is no program: give each word by itself")
    raise WrongCall(f"{text.shortened(name, 200)!r} is not a program that can be run")
