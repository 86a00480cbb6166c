"""Keeps secrets out of setups: by a setting's name, by a value's shape, and wherever a known secret turns up again."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from monitor.setups.values import Setup

HIDDEN = "<secret>"
#: A shorter value, such as `1` or `none`, would be found in harmless text.
MIN_TRACKED_LENGTH = 6
MAX_TRACKED = 200

_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
#: These match a name's parts, in lower case and joined by spaces.
_SECRET_NAME = re.compile(
    r"pass(?:word|wd|phrase)|secret|credential|webhook|authorization|\bcookies?\b|connection string"
    r"|\b(?:api|access|auth|private|hf|hub|github|wandb|bearer) ?(?:keys?|token)\b"
)
_SECRET_ENDING = re.compile(r"(?:token|\bkey|\bauth|\bpass|[a-z] pwd|\bpw|\bpat|\bcreds|\bdsn|\bsas|\bsig(?:nature)?)$")
_HARMLESS_ENDING = re.compile(
    r"\b(?:bos|eos|eod|eot|pad|unk|sep|cls|mask|image|start|stop|end|per|special|first|last) token$"
    r"|\b(?:initializer|placeholder|response|instruction|think|video|audio) token$"
    r"|\b(?:input|output|prompt|response|label|text|json|chosen|rejected|sort|metric|reward|fn) key$"
    r"|\b(?:forward|backward|single|two|low|high|band) pass$|\b(?:max|min|num|n) (?:[a-z]+ )?token$|\bntoken$"
)
#: In a config these name a field of a batch. In capitals they are as likely to be a service's key.
_FIELD_ENDING = re.compile(
    r"\b(?:stage|monitor|image|video|audio|target|question|answer|messages?|caption|data|labels|features?|obs|action"
    r"|src|tgt|loss|d|dim) key$"
)
#: Under such a name, a value is hidden if it looks random.
_SUSPECT_NAME = re.compile(r"\b(?:tokens?|keys?|auth|login|sas)\b")
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[\w+=-]{12,}")
_NAMES_A_COMMIT = re.compile(r"\b(?:revision|rev|commit|sha|hash|ref|version)\b")

_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|npm)_[A-Za-z0-9]{16,}|(?:github_pat_|wandb_v1_|glpat-|nvapi-|pypi-)[\w-]{16,}"
    r"|sk-[\w-]{16,}|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,2000}\.[\w.-]{8,})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?s:.*)"
    # In Azure's addresses, a container stands where others have a user.
    r"|(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)[^\s/]{1,500}(?=@)"
    r"|(?<=://)[^\s/:@]{1,100}:(?![0-9]+/)[^\s@]{1,200}(?=@)"
    r"|(?:(?<=hooks\.slack\.com/)|(?<=/webhooks/)|(?<=/webhook/)|(?<=/hook/))[^\s\"']+"
    r"|(?:(?<=Bearer )|(?<=Basic )(?![A-Z]?[a-z]+(?![\w=+/]|[.~-]\w)))[\w.~+/=-]{8,}"
)
#: A key of Weights & Biases. A commit looks the same, but has its place in a path or under a telling name.
_FORTY_HEX_DIGITS = re.compile(r"(?<![\w/@])[0-9a-f]{40}(?![\w/])")
#: `name=`, `"name": ` or `--name ` within a longer text.
_LABEL = re.compile(r"(?<![\w.-])(?:([\w.-]{1,100})\\?[\"']?[ ]?[=:][ ]*|(--[\w.-]{1,100})\s+(?!--))")
_LABELLED = re.compile(r"\\?\"[^\"]*\"?|'[^']*'?|[^\s&\"']+")

_SUBSTITUTION = re.compile(r"(\bs(?:([/|#,@!:])|\{)(.{1,500}?)(?(2)\2|\}\s*\{)).{1,2000}?(?=(?(2)\2|\}))")


@functools.lru_cache(maxsize=4096)
def _parts_of(name: str) -> str:
    return " ".join(_NAME_PART.findall(name)).lower()


def names_a_secret(name: str) -> bool:
    parts = _parts_of(name)
    is_harmless = _HARMLESS_ENDING.search(parts) or (_FIELD_ENDING.search(parts) and not name.endswith("KEY"))
    return bool(_SECRET_NAME.search(parts) or (_SECRET_ENDING.search(parts) and not is_harmless))


def _is_secret(name: str, text: str) -> bool:
    return names_a_secret(name) or bool(_SUSPECT_NAME.search(_parts_of(name)) and _RANDOM.fullmatch(text))


class Redactor:
    def __init__(self, named: Iterable[tuple[str, Any]] = ()) -> None:
        self._secrets: list[str] = []
        for name, value in named:
            self.learn(name, value)

    def learn(self, name: str, value: Any) -> None:
        """If the value is a secret, it is from now on hidden under any name."""
        for text in _texts_in(value):
            is_new = len(text) >= MIN_TRACKED_LENGTH and text not in self._secrets
            if is_new and len(self._secrets) < MAX_TRACKED and _is_secret(name, text):
                self._secrets = sorted([*self._secrets, text], key=len, reverse=True)

    def setup(self, setup: Setup) -> Setup:
        for key, value in setup.items():
            self.learn(key, value)
        setup = setup | {key: _without_filled_secrets(key, setup) for key in setup if key.endswith(".edited_by")}
        return {self._without_shapes(key): self._value(key, value) for key, value in setup.items()}

    def text(self, text: str, name: str = "") -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        text = self._without_shapes(text)
        if not _NAMES_A_COMMIT.search(_parts_of(name)):
            text = _FORTY_HEX_DIGITS.sub(HIDDEN, text)
        kept, done = [], 0
        for label in _LABEL.finditer(text):
            is_secret = label.start() >= done and names_a_secret(label[1] or label[2])
            if is_secret and (value := _LABELLED.match(text, label.end())):
                kept += [text[done : label.end()], HIDDEN]
                done = value.end()
        return "".join(kept) + text[done:]

    @staticmethod
    def _without_shapes(text: str) -> str:
        return _SHAPES.sub(HIDDEN, text)

    def _value(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, bool | dict) or value == "":
            return value
        if isinstance(value, list):
            # In a list of arguments, a secret follows its option.
            labels = [each if isinstance(each, str) and each.startswith("--") else "" for each in ["", *value]]
            return [self._value(f"{name}{label}", each) for label, each in zip(labels, value, strict=False)]
        if not isinstance(value, str):
            return HIDDEN if names_a_secret(name) else value
        return HIDDEN if _is_secret(name, value) else self.text(value, name)


def _without_filled_secrets(key: str, setup: Setup) -> Any:
    """Scripts write a config with a placeholder for each secret, and have sed fill it in."""
    if not isinstance(edits := setup[key], str):
        return edits
    file = key.removesuffix("edited_by")
    places = [str(value) for name, value in setup.items() if name.startswith(file) and names_a_secret(name)]

    def hidden(edit: re.Match[str]) -> str:
        is_secret = names_a_secret(edit[3]) or any(edit[3] in each or each in edit[3] for each in places)
        return edit[1] + HIDDEN if is_secret else edit[0]

    return _SUBSTITUTION.sub(hidden, edits)


def _texts_in(value: Any) -> Iterator[str]:
    return (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
