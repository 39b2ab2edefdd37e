"""fork_during_import.py found|run: starts a helper while a thread is held up at that stage of an import."""

import importlib
import importlib.util
import os
import sys
import threading

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper

parent, is_held_up = os.getpid(), threading.Event()


def hold_up(stage):
    if stage == sys.argv[1] and os.getpid() == parent:
        is_held_up.set()
        threading.Event().wait()


class Importer:
    def find_spec(self, name, path, target):
        return importlib.util.spec_from_loader(name, self) if name == "slow" else None

    def create_module(self, spec):
        hold_up("found")

    def exec_module(self, module):
        hold_up("run")
        module.text = "the whole module"


sys.meta_path.append(Importer())
threading.Thread(target=importlib.import_module, args=["slow"], daemon=True).start()
is_held_up.wait()
print(Helper(lambda: importlib.import_module("slow").text).result(Deadline(20)))
