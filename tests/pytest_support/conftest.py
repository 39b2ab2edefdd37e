import pytest

HELPERS = """
import os, subprocess, sys, time

def leave(kind, folder=os.environ["WORKERS"], **environ):
    process = subprocess.Popen([sys.executable, os.environ["WORKER"], kind, folder], env=os.environ | environ)
    while not os.path.exists(f"{folder}/{kind}.ready"):
        time.sleep(0.01)
    return process

def said(kind, folder=os.environ["WORKERS"]):
    while not os.path.exists(f"{folder}/{kind}.ready"):
        time.sleep(0.01)
    return open(f"{folder}/{kind}.ready").read()

def alive(folder=os.environ["WORKERS"]):
    kinds = [name.removesuffix(".lock") for name in os.listdir(folder) if name.endswith(".lock")]
    return {kind for kind in kinds if subprocess.call(["flock", "--nonblock", f"{folder}/{kind}.lock", "true"])}
"""
# pytest-forked 1.7.5 fails every test under pytest 9.2, with or without jobtrack, since reports have a new field.
MEND_FORKED = """
    import pytest_forked
    original = pytest_forked.serialize_report
    def serialize(report):
        return {name: value for name, value in original(report).items() if name != "_id"} | {"nodeid": report.nodeid}
    pytest_forked.serialize_report = serialize
"""


class Suite:
    via = ()

    def __init__(self, box):
        self.box, self.workers = box, box.workers()
        box.write("helpers.py", HELPERS)
        box.env |= {"WORKERS": self.workers.folder, "WORKER": self.workers.command("")[1]}

    def mend_forked(self):
        if pytest.version_tuple >= (9, 2):
            self.box.write("conftest.py", MEND_FORKED)

    def command(self, text, *flags):
        path = self.box.write("test_it.py", text)
        path.write_text("import pytest\nfrom helpers import *\n" + path.read_text())
        return [*self.via, "pytest", "-p", "jobtrack", "--strict-markers", *flags]

    def run(self, text, *flags, **how):
        result = self.box.run(self.command(text, *flags), **how)
        summary = result.out.partition("jobtrack: left behind")[2].partition("short test summary")[0]
        result.leaks = [line for line in summary.splitlines() if line.startswith("leaked ")]
        result.culprits = sorted(line.rpartition("  from ")[2] for line in result.leaks)
        return result


@pytest.fixture
def suite(box):
    return Suite(box)
