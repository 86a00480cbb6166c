"""Bounds the work of reading a script, since a few lines can stand for billions of words."""

from __future__ import annotations

from monitor.config.files import MAX_BYTES

MAX_DEPTH = 40
#: A step is about one word or one command. A script may also take one for each of its characters.
FREE_STEPS = 60_000
CHARACTERS_A_STEP = 4096
MAX_HELD_CHARACTERS = 16 * MAX_BYTES

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep."


class Refused(ValueError):
    """The script cannot be read. The message follows the file's name."""


class NotShell(Refused):
    def __init__(self, text: str, at: int, problem: str) -> None:
        super().__init__(f"line {line_of(text, at)}: not valid bash: {problem}.")


def line_of(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


class Budget:
    def __init__(self, script: str) -> None:
        self._steps = FREE_STEPS + len(script)
        self._held = 0

    def spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Refused("takes too many steps to follow. Does a loop never end, or an expansion keep growing?")

    def copy(self, characters: int) -> None:
        """Call before making a text of that length."""
        self.check(characters)
        self.spend(1 + characters // CHARACTERS_A_STEP)

    @staticmethod
    def check(characters: int) -> None:
        if characters > MAX_BYTES:
            raise Refused(f"expands to more than {MAX_BYTES >> 20} MiB in one place. Does a variable keep doubling?")

    def hold(self, characters: int) -> None:
        self._held += characters
        if self._held > MAX_HELD_CHARACTERS:
            raise Refused(f"expands to more than {MAX_HELD_CHARACTERS >> 20} MiB in all.")
