"""Compares output with a golden file. pytest's option --update-golden writes the files instead."""

import re


class Golden:
    def __init__(self, folder, update):
        self._folder = folder
        self._update = update

    def read(self, name):
        return (self._folder / name).read_text()

    def check(self, name, text):
        if self._update:
            (self._folder / name).write_text(text)
        assert text == self.read(name)


def with_placeholders(text, patterns):
    """Replaces what differs from run to run. `patterns` maps regular expressions to their replacements."""
    for pattern, placeholder in patterns.items():
        text = re.sub(pattern, placeholder, text)
    return text
