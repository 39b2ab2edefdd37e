"""Finds the jobs that sbatch names in what it prints."""

_LONGEST_LINE = 4096


class SbatchOutput:
    def __init__(self, argv: list[str]) -> None:
        # A bare number counts only when it was asked for: wrappers print others.
        self._is_parsable = any(word.startswith("--pars") for word in argv)
        self._unfinished = b""

    def jobs_in(self, data: bytes) -> list[tuple[str, str]]:
        """The number and the cluster of each, from the lines that this data completes."""
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        jobs = (self._job_in(line.decode("ascii", "replace").split()) for line in lines)
        return [(number, cluster) for number, cluster in jobs if number.isdigit()]

    def _job_in(self, words: list[str]) -> tuple[str, str]:
        if words[:3] == ["Submitted", "batch", "job"] and words[4:6] in ([], ["on", "cluster"]):
            return "".join(words[3:4]), "".join(words[6:7])
        number, _, cluster = words[0].partition(";") if self._is_parsable and len(words) == 1 else ("", "", "")
        return number, cluster


def clusters_in(argv: list[str], by_default: str = "") -> list[str]:
    """Those named with -M, before the user's own script or program and its arguments begin."""
    named = by_default
    for index, word in enumerate(argv[1:]):
        previous = argv[index]
        if previous in ("-M", "--cluster", "--clusters"):
            named = word
        elif word.startswith(("-M", "--cluster=", "--clusters=")):
            named = word[2:] if word.startswith("-M") else word.partition("=")[2]
        elif not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            break
    return [cluster for cluster in named.split(",") if cluster]
