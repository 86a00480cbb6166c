"""Runs commands on bad files, in a process whose memory is capped. Run more seeds by hand after changing a reader."""

import io
import os
import random
import re
import resource
import signal
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil

from monitor.cli.main import main
from tests.test_diff import BAD
from tests.test_diff_scripts import CASES, REFUSED, generated

MAX_SECONDS, MAX_ADDED_BYTES = 10, 1 << 30
REPOSITORY = Path(__file__).parent.parent
SIGNS = """' " ` \\ $ $( $(( ${ } { ) )) ( (( [[ ]] [ ] ; ;; & && | || < << <<< > # ## % : :- / // = += , .. * ? ! @"""
PIECES = [
    *SIGNS.split(),
    *["if ", "then ", "fi", "for ", " in ", "do ", "done", "case ", "esac", "while ", "eval ", "shift ", "set -- "],
    *["declare -A ", "read ", "printf ", "%99999999999s", "**", "<<EOF\n", "\nEOF\n", "$'\\U", "$@", "9" * 30, "/0"],
    *["\n", "\r", "\t", " ", "\0", "é", "\ufeff", "\x1b", "&a ", "*a", "!!", ": ", "- ", "-1", "1e999", ".nan", "<<: "],
]


def mutated(text, chance):
    parts = re.findall(r"\w+|.", text, re.DOTALL)
    for _ in range(chance.choice([1, 1, 2, 4, 10])):
        start = chance.randrange(len(parts) + 1)
        stop = start + chance.choice([0, 0, 1, 1, 3, 20])
        elsewhere = chance.randrange(len(parts) + 1)
        choices = [[], [chance.choice(PIECES)], [chance.choice(PIECES)], parts[elsewhere : elsewhere + 8]]
        parts[start:stop] = chance.choice([*choices, parts[start:stop] * 50])
    return "".join(parts)


def cap(folder):
    os.chdir(folder)
    Path("warm.sh").write_text("python train.py")
    outcome_of("diff", "warm.sh", "warm.sh")
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_ADDED_BYTES, -1))


def outcome_of(*words):
    """Past the cap on time, the signal's default action ends the process, even inside a regular expression."""
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as error:
        return main(words), error.getvalue()


def fuzz(folder, seeds):
    scripts = [textwrap.dedent(each) for each in CASES.values()]
    configs = [(REPOSITORY / f"yaml/{name}.yaml").read_text() for name in ("light", "default", "full")]
    configs += re.findall(
        r"```(?:yaml|json)\n(.*?)```", "".join(map(Path.read_text, sorted(REPOSITORY.glob("docs/*.md")))), re.DOTALL
    )
    cap(folder)
    statuses = set()
    for seed in seeds:
        print(seed, flush=True)
        chance = random.Random(seed)
        if seed % 4:
            script = chance.choice(
                [chance.choice(scripts), generated("<statement>\n" * 3 + "python t.py <words>", chance)]
            )
            Path("a.sh").write_text(mutated(script, chance))
            commands = [["diff", "a.sh", "warm.sh"]]
        else:
            Path("a.yaml").write_text(mutated(chance.choice(configs), chance))
            commands = [["diff", "a.yaml", "warm.sh", "--json"], ["config", "check", "a.yaml"]]
        for words in commands:
            status, error = outcome_of(*words)
            assert status < 2 or "a.sh" in error or "a.yaml" in error or words[0] == "config", error
            statuses.add(status)
    assert statuses >= {1, 2}


def exceed_limits(folder):
    cases = {f"{name}.sh": case for name, case in REFUSED.items()} | BAD
    cap(folder)
    for name, (content, cause) in cases.items():
        Path(name).write_text(content)
        status, error = outcome_of("diff", name, name)
        assert (status, cause in error) == (2, True), (name, error)
    # No bigger on disk than an empty file.
    for name in ("huge.sh", "huge.yaml"):
        with Path(name).open("wb") as file:
            file.truncate(1 << 36)
    Path("ranks.yaml").write_text('ranks: "0-99999999999"')
    Path("steps.yaml").write_text('trace: {steps: ["0-99999999999"]}')
    for words, cause in (
        (["diff", "huge.sh", "warm.sh"], "larger than 1 MiB"),
        (["config", "check", "huge.yaml"], "larger than 1 MiB"),
        (["diagnose", str(REPOSITORY / "tests/stored/format1"), "-c", "ranks.yaml"], "at most"),
        (["diagnose", str(REPOSITORY / "tests/stored/format1"), "-c", "steps.yaml"], "at most"),
    ):
        status, error = outcome_of(*words)
        assert (status, cause in error) == (2, True), (words, error)
    stored = str(REPOSITORY / "tests/stored/format1")
    assert outcome_of("export", stored, "-o", "all.csv", "--steps", f"0-{10**17}", "--ranks", f"0-{10**17}")[0] == 0
