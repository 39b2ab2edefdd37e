"""Removing a recorded directory."""

import os

from scripts.lib.bench.measure import compare, cost, report, sandbox, side_by_side
from tests.support.sandbox import gitlab


def make_tree(box):
    """1,000 directories of 100 empty files, already written to the disk."""
    top = box.folder()
    for number in range(1000):
        (folder := top / str(number // 100) / str(number)).mkdir(parents=True)
        for name in range(100):
            os.close(os.open(folder / str(name), os.O_CREAT | os.O_WRONLY))
    os.sync()
    return top


def tree():
    with sandbox() as box:

        def reap():
            box.jobtrack("record-path", top := make_tree(box), env=gitlab(1))
            measured = cost(box, "jobtrack", "reap", env=gitlab(1))
            assert not top.exists()
            return measured

        ours, theirs = side_by_side(5, reap, lambda: cost(box, "rm", "-rf", make_tree(box)))
    compare("reap a tree of 100,000 files, beside rm -rf", ours, theirs, most=2)
    report("  its peak memory", ours.megabytes, "MB", most=60)
