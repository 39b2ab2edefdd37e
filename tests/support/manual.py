"""Takes the examples and the transcripts out of the manual's pages."""

import getpass
import os
import re

from tests.support.engine import IMAGE
from tests.support.sandbox import CHECKOUT, squeezed

PAGES = {path.name: path for path in (*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*.md")))}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def transcripts(page):
    """By their first line."""
    return dict(text.split("\n", 1) for _, text in blocks(page, "console"))


def shape(output):
    """Its lines, without what differs from one host or run to the next."""
    varying = {
        r"https://\S+": "URL",
        r"(?<!\w)/[\w./-]+/": "/FOLDER/",
        r"\b[0-9a-f]{8}\b": "RUN",
        rf"\b(?:gpu07|{re.escape(os.uname().nodename)})\b": "HOST",
        rf"  (?:gitlab-runner|{re.escape(getpass.getuser())})  ": "  USER  ",
        r"\bpython[\d.]*": "python",
        r"\b\d+ (?:s|min|h|d)  ": "AGE  ",
        r"(sleeping) in \w+": r"\1",
        r"\d\d:\d\d:\d\d\.\d+": "TIME",
        # Any number but a count of things.
        r"\d+(?!\d| process| Slurm job)": "N",
    }
    output = squeezed(output)
    for pattern, placeholder in varying.items():
        output = re.sub(pattern, placeholder, output)
    return output.strip().splitlines()


class Examples:
    """Runs commands of the manual, among real things that take the place of those that they name."""

    def __init__(self, box, slurm):
        self._box = box
        box.folder("scratch")
        box.env["PYTEST_PLUGINS"] = "jobtrack.pytest_plugin"
        box.write("job.sh", "#!/bin/sh\nsleep 600\n")
        box.write("test_nothing.py", "def test_nothing(): pass")
        server = box.start_run("listening", how="none")
        pid, port = server.ready("listening").split()
        box.start_run().kill_root()
        self._real = {
            "5120": pid,
            "29500": port,
            "--job 8812": f"--job {slurm.submit('--hold')}",
            "$SLURM_JOB_ID": "9999999",
            "7f3a91c2": box.journals()[0].name[:8],
            "/builds/team/app/jobtrack-output": "out",
            "kubectl": "echo",
            "docker run -d": "docker create",  # Only root's private engine can run a container.
            "postgres": f"{IMAGE} true",
        }

    def run(self, language, text):
        for example, real in self._real.items():
            text = text.replace(example, real)
        if language == "sh":
            result = self._box.run(["bash", "-eo", "pipefail", "-c", text])
        else:
            example = self._box.write("example.py", text)
            result = self._box.run(["pytest", "-q", "-W", "error", example, "test_nothing.py"])
        assert result.code == 0, (text, result)
        assert "jobtrack: cannot" not in result.err, (text, result)
