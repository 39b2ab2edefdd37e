"""The faults and the sweeps that strike all runs at once."""

import contextlib
import os
import random

from scripts.lib.soak.world import HOSTS, TIMERS_FLAGS, USERS

PID_MAX = 1500


def disturb(world, seed, finished):
    """A sweep is no fault, so it comes in any case."""
    chance = random.Random(seed)
    faults = ("controller stopped", "controller frozen", "disk full") if world.with_faults else ()
    while not finished.wait(chance.uniform(1, 4)):
        fault = chance.choice((*faults, "sweep", "sweep"))
        world.counts[fault] += 1
        if fault == "sweep":
            world.sweep(chance.choice(HOSTS), chance.choice(USERS))
        elif fault == "disk full":
            with contextlib.suppress(OSError), (world.disk / "filler").open("wb") as filler:
                filler.write(bytes(64 << 20))
            finished.wait(chance.uniform(0.5, 2))
            (world.disk / "filler").unlink(missing_ok=True)
        else:
            with world.controller, world.cluster.down() if "stopped" in fault else world.cluster.frozen():
                finished.wait(chance.uniform(0.5, 3))


def sweep_as_a_timer(world, seed, finished):
    chance = random.Random(f"{seed}/timer")
    while not finished.wait(chance.uniform(0.1, 0.6)):
        world.counts["timer's sweep"] += 1
        # Few runs are on the twin.
        (host,) = chance.choices(HOSTS, weights=(5, 1))
        world.sweep(host, chance.choice(USERS), chance.choice(TIMERS_FLAGS))


def make_pids_wrap(world, finished):
    """pid_max belongs to the whole machine on most kernels. The counter is this namespace's own."""
    while world.with_faults and not finished.wait(0.05):
        with open("/proc/sys/kernel/ns_last_pid", "r+b", buffering=0) as counter:
            if int(counter.read()) > PID_MAX:
                os.pwrite(counter.fileno(), b"300", 0)
                world.counts["PID wraps"] += 1
