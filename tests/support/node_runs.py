"""Runs on the nodes of a `ThreeNodes` cluster."""

import shutil
import sys
from pathlib import Path

from tests.support.sandbox import CHECKOUT, Workers
from tests.support.three_nodes import NODES

KINDS = ("double_fork", "emptied_environment", "ignores_sigterm")


def node_script(box, how="api", nodes=NODES):
    """What to run on each node, and the workers that this leaves there."""
    folder = box.folder()
    workers = {node: Workers(box.folder(f"{folder.name}/{node}")) for node in nodes}
    root = " ".join(Workers(folder / "$SLURMD_NODENAME").root_command(how, *KINDS))
    return ["bash", "-c", f"exec {root} >/dev/null 2>&1"], workers


def wait_for(workers):
    for one in workers.values():
        for kind in ("root", *KINDS):
            one.ready(kind)


def left(workers):
    return {node: len(one.left()) for node, one in workers.items()}


def epilog_recipe(box):
    """The shipped one. It reads the ledger in the user's home, which for a test must be the sandbox's."""
    program = box.write(
        "jobtrack", f'#!/bin/sh\nJOBTRACK_STATE_DIR={box.state} exec {Path(sys.executable).parent}/jobtrack "$@"\n'
    )
    program.chmod(0o755)
    recipe = shutil.copy(CHECKOUT / "docs/recipes/epilog.sh", box.path / "epilog.sh")
    quicker = recipe.read_text().replace("--grace 5s", "--grace 0.5s")
    recipe.write_text(quicker.replace("/usr/local/bin/jobtrack", str(program)))
    return recipe
