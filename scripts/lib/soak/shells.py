"""The shells of GitLab jobs. The shell executor pipes a script into a bash that leads its process group."""

import shlex

# It is a shell so that it starts the after_script as promptly as a real runner, however busy the soak itself is.
# Its own input is descriptor 3 of the after_script, and its output and exit code are the after_script's.
_RUNNER = """
unset CI_JOB_ID
set -o monitor
bash <<<"$1" &>/dev/null
bash 3<&0 <<<"$2"
exit $?
"""


def runner(script, after_script):
    return ["bash", "-c", _RUNNER, "runner", script, after_script]


def line(*words):
    return shlex.join(map(str, words))


def exporting(variables, *lines, at_last="exit 0"):
    """The shell executor's script. The variables show only in the commands that it starts.

    The lines run in a subshell. If they succeed, the shell itself runs `at_last`.
    """
    exports = [line("export", f"{name}={value}") for name, value in variables.items()]
    body = "\n".join([*exports, *lines])
    return f"set -o errexit -o pipefail\n: | {line('eval', body)}\n{at_last}\n"


def inheriting(variables, *lines, at_last="exit 0"):
    """The script turns its shell into one that has the variables from its start, as under other executors."""
    assignments = [f"{name}={value}" for name, value in variables.items()]
    body = "\n".join([*lines, at_last])
    return line("exec", "env", *assignments, "bash", "-ec", body)
