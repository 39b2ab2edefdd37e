"""What every stand-in runs: `python -I -S stand_in_main.py SCRIPT REAL PLAIN NAME ARGUMENT...`.

SCRIPT is the stand-in as it was called, and REAL the command behind it. PLAIN is a command known to be no wrapper.
A script of an earlier release may still call this file. So if these words change, the file needs a new name.
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../..")))

from jobtrack.linux import search_path
from jobtrack.record import keeper
from jobtrack.record.stand_in import RealCommand, targets_of_call, write_as_owner_of
from jobtrack.table import STOOD_IN_FOR


def main(script: str, real: str, plain: str, name: str, *arguments: str) -> None:
    search_path.restore_signals()
    keeper.occupy_closed_streams()
    is_plain = bool(plain) and os.path.realpath(real) == os.path.realpath(plain)
    command = RealCommand(real, [name, *arguments], may_be_a_wrapper=not is_plain)
    try:
        write_as_owner_of(script)
        targets = targets_of_call(script)
    except OSError:  # As with no descriptor left. The call goes ahead.
        targets = []
    STOOD_IN_FOR[name].load("stand_in").follow(command, targets)
    command.replace_this_process()


if __name__ == "__main__":
    main(*sys.argv[1:])
