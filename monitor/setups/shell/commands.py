"""What one simple command does to the shell, and what it launches."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from monitor.setups.arguments import is_override
from monitor.setups.shell import assignments, surroundings
from monitor.setups.shell.assignments import ASSIGNMENT, BUILTINS, DECLARING, Assignment, status_of
from monitor.setups.shell.conditions import evaluate_double_brackets, evaluate_test
from monitor.setups.shell.files import TEXT, Files, written_file
from monitor.setups.shell.launchers import Launcher, Start, directives_in, known_commands, take_apart
from monitor.setups.shell.launches import setup_of
from monitor.setups.shell.limits import MAX_DEPTH, TOO_DEEP, NotShell, Refused
from monitor.setups.shell.paths import Action
from monitor.setups.shell.state import ARGUMENTS, DEFAULT_SEPARATORS, NAME, Status, Variable
from monitor.setups.shell.syntax import Command, parse
from monitor.setups.shell.unknowns import is_known, is_loose

if TYPE_CHECKING:
    from monitor.setups.shell.flow import Shell

_JUMPS = "break", "continue", "return", "exit"
#: Scripts keep a job's number in this way, to make another job wait for it. One that submits itself adds nothing.
_SUBMISSION = re.compile(r'(?!.*[\s/]"?\$(?:0|\{0\})"?[\s)])"?\$\((\s*sbatch\s[^()]*)\)"?')


class Commands:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._state, self._expander = shell, shell.state, shell.expander
        self.files = Files(shell.expander)
        #: A mark for each file that the script sources.
        self.sourced: dict[str, None] = {}
        #: The names of commands that have options, and were not taken for programs.
        self.passed_over: dict[str, None] = {}
        #: Where a command begins with an option, which a broken continuation has cut off from its own.
        self.cut_off: list[int] = []
        #: The launchers around the shell that is being followed, as in `srun bash -c ...`.
        self._around: list[Launcher] = []
        self._depth = 0

    def run(self, command: Command) -> Status:
        state, expander, words = self._state, self._expander, command.words
        if words and words[0].startswith("[[") and words[0].endswith("]]"):
            return evaluate_double_brackets(expander, words[0])
        if words and words[0].startswith("(("):
            return status_of(expander, expander.number(words[0][2:-2]))
        assigned: list[re.Match[str]] = []
        while len(assigned) < len(words) and (assignment := ASSIGNMENT.fullmatch(words[len(assigned)])):
            assigned.append(assignment)
        words = words[len(assigned) :]
        if words and words[0] in DECLARING:
            return assignments.declare(expander, words[0], words[1:])
        if not (fields := expander.fields(words)):
            for assignment in assigned:
                if submission := _SUBMISSION.fullmatch(assignment[4]):
                    self._shell.apart(partial(self._run_text, submission[1]))
                Assignment.of(expander, assignment).apply(expander)
            last = assigned[-1][0] if assigned else ""
            return state.described(last) if re.search(r"`|\$\((?!\()", last) else True
        if not assigned:
            return self._run_fields(fields, command)
        with state.frame():
            for assignment in assigned:
                state.make_local(assignment[1])
                Assignment.of(expander, assignment).apply(expander)
                state.put(assignment[1], replace(state.get(assignment[1]) or Variable(), is_exported=True))
            return self._run_fields(fields, command)

    def _run_fields(self, fields: list[str], command: Command) -> Status:
        shell, expander, (name, *arguments) = self._shell, self._expander, fields
        if name in shell.functions:
            return self._call(shell.functions[name], arguments)
        if name in BUILTINS:
            return BUILTINS[name](expander, arguments)
        if name in ("true", "false", ":"):
            return name != "false"
        if name in ("[", "test"):
            return evaluate_test(expander, arguments[: -1 if name == "[" else None])
        if name == "read":
            return assignments.read(expander, arguments, self.files.text_given_to(command))
        if name in _JUMPS:
            return self._jump(name, "".join(arguments[:1]))
        if name in ("source", "."):
            return self._source(" ".join(arguments))
        if name == "eval":
            text = " ".join(arguments)
            return self._source(text) if is_loose(text) and " " not in text else self._run_text(text)
        if name == "printf" and arguments[:1] == ["-v"] and NAME.fullmatch(variable := "".join(arguments[1:2])):
            self._state.forget(variable, " ".join(fields))
        elif (name.startswith("--") or is_override(name)) and not self._depth:
            self.cut_off.append(command.start)
            return False
        status = self._start(fields, command)
        return shell.jump("exit", status) if name == "exec" and arguments else status

    def _jump(self, kind: str, argument: str) -> Status:
        if kind in ("break", "continue"):
            return self._shell.jump(kind, True, int(argument) if re.fullmatch("[1-9][0-9]?", argument) else 1)
        if not is_known(argument):
            return self._shell.jump(kind, self._state.unknowns.description(f"{argument} is 0"))
        return self._shell.jump(kind, argument == "0" if argument else self._state.status)

    def _call(self, body: Action, arguments: list[str]) -> Status:
        state = self._state
        with state.frame():
            state.make_local(ARGUMENTS)
            self._pass(arguments)
            return self._shell.up_to("return", body)

    def _pass(self, arguments: list[str]) -> None:
        """After `main "$@"`, the arguments are still the caller's, and so have their defaults."""
        if arguments == [self._state.unknowns.value("$@")]:
            self._state.variables[ARGUMENTS] = None
        else:
            self._state.put(ARGUMENTS, Variable.of_words(arguments))

    def _source(self, file: str) -> Status:
        state = self._state
        self.sourced[state.unknowns.value(file)] = None
        if not re.search(known_commands().environment_files, state.unknowns.description(file)):
            state.let_anything_be_set(file)
        return True

    def _run_text(self, text: str) -> Status:
        self._state.budget.spend(10 + len(text) // 8)
        if self._depth > MAX_DEPTH:
            raise Refused(TOO_DEEP)
        try:
            statement = parse(text)
        except NotShell as error:
            raise Refused(f"in a text that it gives to eval or to a shell, {error}") from None
        self._depth += 1
        try:
            return self._shell.run(statement)
        finally:
            self._depth -= 1

    def _start(self, fields: list[str], command: Command) -> Status:
        state, start = self._state, take_apart(fields, self._state.budget.spend)
        state.is_under_slurm |= any(launcher.name in ("srun", "sbatch") for launcher in start.launchers)
        if start.reads_a_script and start.script is None:
            file = written_file(start.words[0], state) if start.words else None
            start.script = (
                file.elements.get(TEXT) if file else None if start.words else self.files.text_given_to(command)
            )
        if start.script is not None and not (is_loose(start.script) and " " not in start.script):
            return self._shell.apart(partial(self._run_in_new_shell, start, start.script))
        start.words = start.words if start.script is None else [start.script]
        start.launchers[:0] = self._around
        if start.is_launch:
            self._shell.paths.launch(setup_of(start, state))
            return True
        self.files.follow(fields, command)
        surroundings.follow(fields, state)
        if start.is_unknown_with_options:
            self.passed_over[start.name] = None
        return start.name in known_commands().preparing or state.unknowns.description(" ".join(fields))

    def _run_in_new_shell(self, start: Start, script: str) -> Status:
        state, around = self._state, self._around
        state.budget.spend(len(variables := state.snapshot()) // 16)
        inherited = start.environment_from(state.exported())
        state.variables.update({name: None for name in variables if NAME.fullmatch(name)})
        state.variables.update({name: Variable({0: text}, is_exported=True) for name, text in inherited.items()})
        state.put("IFS", Variable({0: DEFAULT_SEPARATORS}))
        self._pass(start.words[1:])
        self._around = [*around, *start.launchers]
        if self._around and self._around[-1].name == "sbatch":
            self._around[-1].options[:0] = directives_in(script)
        try:
            return self._run_text(script)
        finally:
            self._around = around
