"""Amounts of memory, and what they are spent on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

CATEGORIES = "weights", "gradients", "optimizer_state", "activations", "temporaries", "communication_buffers"
WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES, COMMUNICATION = CATEGORIES

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,15})?)\s*(?:([kmgt])(i?)(b?)|b)\s*", re.IGNORECASE)


def size_in_words(size: float) -> str:
    units = (2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")
    unit, name = next((pair for pair in units if abs(size) >= pair[0]), (1, "B"))
    return f"{size / unit:,.0f} {name}" if abs(size) >= 99.95 * unit else f"{size / unit:.3g} {name}"


def parse_size(text: str) -> int:
    """`80GiB`, `80Gi` and `80G` count in 1,024s, as schedulers do, and `80GB` in 1,000s."""
    if not (match := _SIZE.fullmatch(text)) or not float(match[1]):
        raise ValueError("should be a size with its unit, such as 80GiB or 24GB")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** (1 + "kmgt".index(prefix.lower()) if prefix else 0))


def by_like_modules(sizes: Mapping[str, int]) -> Counter[str]:
    """Adds up the same module of every layer, under a name such as `blocks.*.up (12)`."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sizes:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    labels = {f"{glob} ({len(names)})" if names[1:] else names[0]: names for glob, names in alike.items()}
    return Counter({label: sum(sizes[name] for name in names) for label, names in labels.items()})
