"""The lines that this release writes to a journal, to the letter. Earlier releases have to read them."""

import json
import os
import re
from collections import defaultdict

from jobtrack.ledger import records
from tests.support.golden import with_placeholders
from tests.support.sandbox import gitlab

TEST = """
    import subprocess

    def test_submits(jobtrack):
        subprocess.run("sbatch --hold --output=/dev/null -J train --wrap true", shell=True)
        jobtrack.spare_job("77_1")
        jobtrack.spare_pid(subprocess.Popen(["sleep", "600"]))
        jobtrack.record_pid(subprocess.Popen(["sleep", "600"]))
        jobtrack.record_job(9999999)
        subprocess.Popen(["sleep", "600"])
"""


def varying(box):
    return {
        re.escape(str(box.path)): "/BOX",
        rf'"{re.escape(os.uname().nodename)}"': '"HOST"',
        r'"boot":"[^"]+"': '"boot":"BOOT"',
        r'"[0-9a-f]{15}"': '"RUN"',
        r'"id":"\d+"': '"id":"N"',
        r'"(time|since|ticks|pid|start|sid|session|label|namespace|init_start|last_pid)":[\d.]+': r'"\1":N',
        # Not every machine has an ID.
        r',"machine":\d+': "",
        # It is set only inside a PID namespace.
        r',"directory":"[^"]*"': "",
    }


def test_the_lines_of_a_run_that_leaks(box, slurm, golden):
    box.write("test_it.py", TEST)
    script = "jobtrack run --supersede main -- pytest -q -p jobtrack --jobtrack; exit $?"
    assert box.shell(script, env=gitlab(8812)).code == 0
    journals = sorted((path.read_text() for path in box.journals(box.output / ".jobtrack")), key=len, reverse=True)
    golden.check("written.jsonl", with_placeholders("".join(journals), varying(box)))


def test_every_field_of_every_record_keeps_its_name_and_its_place(golden):
    lines = golden.read("every-field.jsonl")
    found, bad = records.from_lines(lines.encode())
    assert bad == []
    assert "".join(map(records.to_line, found)) == lines
    assert {type(record) for record in found} == set(records.Record.__args__)
    keys = defaultdict(set)
    for line, record in zip(lines.splitlines(), found, strict=True):
        keys[type(record)] |= json.loads(line).keys()
    keys[records.Spared].remove("job")  # Format 1 has it in place of a kind and an ID.
    assert keys == {kind: {"v", "type", *kind._fields} for kind in keys}
    stored_items = (item for line in lines.splitlines() for item in json.loads(line).get("items", ()))
    assert {key for item in stored_items for key in item} == set(records.STORED_KEYS)
