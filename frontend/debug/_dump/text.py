"""Differences between the texts of stages, and colours for a terminal."""

from __future__ import annotations

import difflib
import re

# The numbers of values and buffers shift whenever one is added, which is no change worth showing.
_NUMBERING = re.compile(r"(?<=%)\d+\b|(?<=\bb)\d+\b")
_CONTEXT = 3
# The pattern of each kind of token, and its colour's code.
_KINDS = (
    (r"^\+.*", 32),
    (r"^-.*", 31),
    (r'#.*| (?:at|in|gradient_of) ".*', 2),
    (r'"(?:[^"\\]|\\.)*"', 32),
    (r"%[\w.@]+", 36),
    (r"\b\w+\[[\w,+*/()-]*\]", 33),
    (r"\b\w+(?=\()", 1),
    (r"\b(?:graph|then|otherwise|body|symbol|require|buffer|input|kernel|write|return)\b", 35),
)
_TOKENS = re.compile("|".join(f"({pattern})" for pattern, _ in _KINDS), re.MULTILINE)


def difference(old: str, new: str, old_name: str, new_name: str) -> str:
    """Return a unified diff in which lines that differ only in numbering or indentation count as equal."""
    before, after = old.splitlines(), new.splitlines()
    first, second = ([_NUMBERING.sub("", line.strip()) for line in lines] for lines in (before, after))
    matcher = difflib.SequenceMatcher(None, first, second)
    lines = [f"--- {old_name}", f"+++ {new_name}"]
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        lines.append(f"@@ -{a + 1},{a_end - a} +{b + 1},{b_end - b} @@")
        for tag, a, a_end, b, b_end in group:
            if tag == "equal":
                lines += [f" {line}" for line in after[b:b_end]]
            else:
                lines += [f"-{line}" for line in before[a:a_end]]
                lines += [f"+{line}" for line in after[b:b_end]]
    return "\n".join([*lines, ""])


def coloured(text: str) -> str:
    """Return a dump or a diff with a terminal's colour codes."""
    return _TOKENS.sub(lambda match: f"\x1b[{_KINDS[(match.lastindex or 1) - 1][1]}m{match[0]}\x1b[0m", text)
