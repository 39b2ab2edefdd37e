"""What every stand-in runs: `python -I -S main.py SCRIPT REAL PLAIN NAME ARGUMENT...`.

SCRIPT is the stand-in as it was called, and REAL the command behind it. PLAIN is a command known to be no wrapper.
A script of an earlier release may still call this file. So if these words change, the file needs a new name.
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../../..")))

from jobtrack.record import keeper, real_command, stand_in_folder, stand_in_ledger
from jobtrack.record.real_command import Command


def main(script: str, real: str, plain: str, name: str, *arguments: str) -> None:
    real_command.restore_signals()
    keeper.occupy_closed_streams()
    is_plain = bool(plain) and os.path.realpath(real) == os.path.realpath(plain)
    command = Command(real, [name, *arguments], may_be_a_wrapper=not is_plain)
    try:
        targets = stand_in_ledger.targets_of_call(script)
    except OSError:  # As with no descriptor left. The call goes ahead.
        targets = []
    if name in stand_in_folder.SLURM_COMMANDS:
        from jobtrack.record.stand_ins.slurm import record
    elif name == "ssh":
        from jobtrack.record.stand_ins.ssh import record
    else:
        from jobtrack.record.stand_ins.containers import record
    record(command, targets)
    command.replace_this_process()


if __name__ == "__main__":
    main(*sys.argv[1:])
