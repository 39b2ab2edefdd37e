"""When a file, or anything in a directory, was last changed."""

import contextlib
import os
import stat


def has_changed_since(path: str, moment: float) -> bool:
    """It follows no link and stays on one file system. What cannot be read counts as unchanged."""
    top = os.lstat(path)
    if top.st_ctime >= moment:
        return True
    waiting = [path] if stat.S_ISDIR(top.st_mode) else []
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                info = entry.stat(follow_symlinks=False)
                if info.st_ctime >= moment:
                    return True
                if stat.S_ISDIR(info.st_mode) and info.st_dev == top.st_dev:
                    waiting.append(entry.path)
    return False
