"""Splits the text of a reasoning model into reasoning and answer, in whichever format the model turns out to use.

The front end does this to make a choice's text, and the grammar's logits processor to learn where the answer begins.
"""

import re
from typing import Protocol

from engine.core.messages import Prefill
from engine.text import harmony
from engine.text.markers import MarkerFinder

CLOSING_MARKERS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
"""For each marker that opens a block of reasoning, the marker that closes it."""
OPENING_MARKER = re.compile("|".join(map(re.escape, CLOSING_MARKERS)))


class _Format(Protocol):
    """Reads an output whose format is known."""

    markers: tuple[str, ...]
    """The markers that have a meaning at this point."""
    last_marker: str

    @property
    def in_answer(self) -> bool: ...

    @property
    def in_reasoning(self) -> bool: ...

    @property
    def reasoning(self) -> str: ...

    def add(self, text: str) -> str:
        """Take more text, and return what it adds to the answer."""

    def flush(self) -> str:
        """Give up the text that is held back, and return what it adds to the answer."""


class _Block:
    """Reads the rest of a block of reasoning, and then the answer."""

    def __init__(self, closing_marker: str, prefill: str, is_constrained: bool) -> None:
        self.markers: tuple[str, ...] = (closing_marker,)
        self.last_marker = ""
        self._finder = MarkerFinder(self.markers)
        self._finder.split(prefill)
        self._prefilled_characters = len(self._finder.held)  # The prefill may end inside the closing marker.
        self._is_constrained = is_constrained
        self._reasoning: list[str] = []
        self._skips_whitespace = False

    @property
    def in_answer(self) -> bool:
        return not self.markers

    @property
    def in_reasoning(self) -> bool:
        return bool(self.markers)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)[self._prefilled_characters :]

    def add(self, text: str) -> str:
        if self.markers:
            text = self._add_reasoning(text)
        if self._skips_whitespace:
            text = text.lstrip()
            self._skips_whitespace = not text and not self._is_constrained  # A grammar may ask for white space.
        return text

    def flush(self) -> str:
        self._reasoning.append(self._finder.release())
        return ""

    def _add_reasoning(self, text: str) -> str:
        """Returns the text after the closing marker, if that has come."""
        pieces = self._finder.split(text)
        for position, piece in enumerate(pieces):
            if piece in self.markers:
                self.last_marker = piece
                self.markers = ()
                self._skips_whitespace = True
                return "".join(pieces[position + 1 :]) + self._finder.release()
            self._reasoning.append(piece)
        return ""


class _AnswerOnly:
    """Reads an output that has no reasoning."""

    markers: tuple[str, ...] = ()
    last_marker = ""
    in_answer = True
    in_reasoning = False
    reasoning = ""

    def add(self, text: str) -> str:
        return text

    def flush(self) -> str:
        return ""


class ReasoningSplitter:
    """Keeps the reasoning of one output, and passes on its answer. The prefill or the first text decides the format."""

    def __init__(self, prefill: Prefill, is_constrained: bool) -> None:
        self._prefill = prefill
        self._is_constrained = is_constrained
        self._format = self._format_of_prefill()
        self._beginning = ""  # The first text is held back while it may yet become one of the openings.
        self._openings = [*CLOSING_MARKERS, harmony.START, harmony.CHANNEL]
        if prefill.text.endswith(harmony.ASSISTANT_START) and not is_constrained:
            self._openings += [harmony.RECIPIENT_PREFIX, harmony.CONSTRAIN, harmony.MESSAGE]

    @property
    def has_begun(self) -> bool:
        """Whether it is known yet if there is any reasoning."""
        return self._format is not None

    @property
    def in_answer(self) -> bool:
        return self._format is not None and self._format.in_answer

    @property
    def in_reasoning(self) -> bool:
        return self._format is not None and self._format.in_reasoning

    @property
    def reasoning(self) -> str:
        """The reasoning so far, without its markers."""
        return self._format.reasoning.strip() if self._format else ""

    def add(self, text: str) -> str:
        """Take the text of the next token, and return what it adds to the answer."""
        if self._format:
            return self._format.add(text)
        self._beginning += text
        beginning = self._beginning.lstrip()
        for opening in self._openings:
            if beginning.startswith(opening):
                return self._open(opening, beginning)
        if any(opening.startswith(beginning) for opening in self._openings):
            return ""
        return self.flush()

    def add_skipped(self, special_token: str) -> str:
        """Like `add`, for a special token that the answer must not show."""
        markers = self._format.markers if self._format else self._openings
        if special_token in markers:
            return self.add(special_token)
        if self.in_answer or not self.has_begun:
            return self.flush()
        if self.in_reasoning or self._is_constrained:  # A grammar's splitter skips nothing, and the two must agree.
            return self.add(special_token)
        return ""

    def take_marker(self) -> str:
        """The marker that has come since the last call, if any."""
        if not self._format:
            return ""
        marker = self._format.last_marker
        self._format.last_marker = ""
        return marker

    def flush(self) -> str:
        """Give up the text that is held back, and return what it adds to the answer."""
        if self._format:
            return self._format.flush()
        self._format = _AnswerOnly()
        return self._beginning

    def _format_of_prefill(self) -> _Format | None:
        text = self._prefill.text
        if harmony.has_begun_message(text):
            return harmony.HarmonyMessages(text, self._prefill.has_harmony_tokens, self._is_constrained)
        position = 0
        while opening := OPENING_MARKER.search(text, position):
            closing_marker = CLOSING_MARKERS[opening[0]]
            position = text.find(closing_marker, opening.end())
            if position < 0:
                return _Block(closing_marker, text[opening.end() :], self._is_constrained)
        return None

    def _open(self, opening: str, beginning: str) -> str:
        if opening in CLOSING_MARKERS:
            self._format = _Block(CLOSING_MARKERS[opening], "", self._is_constrained)
            self._format.last_marker = opening
            return self._format.add(beginning.removeprefix(opening))
        self._format = harmony.HarmonyMessages("", self._prefill.has_harmony_tokens, self._is_constrained)
        return self._format.add(beginning)
