"""Writes constraints in GBNF, the grammar that llama.cpp and SGLang read."""

import re

_NEEDS_ESCAPE = re.compile(r'[\x00-\x1f"\\]')


def gbnf_of_choice(texts: list[str]) -> str:
    """A grammar that allows exactly these texts."""
    literals = [_NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) for text in texts]
    return "root ::= " + " | ".join(f'"{literal}"' for literal in literals)
