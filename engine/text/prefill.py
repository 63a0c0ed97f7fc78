"""Finds the prefill: the last turn of a prompt, which the model's output continues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from engine.core.messages import Prefill
from engine.text import harmony
from engine.text.detokenizer import Vocabulary
from engine.text.reasoning_splitter import CLOSING_MARKERS, OPENING_MARKER
from engine.text.tokenizer import Tokenizer

_MARKERS = frozenset((*CLOSING_MARKERS, *CLOSING_MARKERS.values(), *harmony.MARKERS))
_PLACEHOLDER_QUESTION = "AQuestionThatTheUserAsks"


@dataclass(frozen=True, slots=True)
class Markup:
    """How one model marks its turns and its reasoning."""

    marker_tokens: Mapping[str, int] = field(default_factory=dict)
    """The markers of reasoning that are single tokens."""
    turn_tokens: frozenset[int] = frozenset()
    """The special tokens that show that a turn has begun or ended."""
    answer_opening: str = ""
    """What the chat template writes between a question and its answer. Some templates use no special token there."""


@lru_cache(maxsize=2)
def markup_of(tokenizer: Tokenizer) -> Markup:
    """Read a model's markup from its added tokens and its chat template."""
    marker_tokens = {}
    turn_tokens = set()
    for token, added in tokenizer.pretrained.added_tokens_decoder.items():
        if added.content in _MARKERS:
            marker_tokens[added.content] = token
        is_within_turn = added.content in _MARKERS and added.content != harmony.START
        if added.special and not is_within_turn:
            turn_tokens.add(token)
    # The token for unknown text can stand anywhere, but some models also use it as their EOS token.
    if tokenizer.pretrained.unk_token_id != tokenizer.pretrained.eos_token_id:
        turn_tokens.discard(tokenizer.pretrained.unk_token_id)
    return Markup(marker_tokens, frozenset(turn_tokens), _answer_opening(tokenizer))


def find_prefill(prompt: Sequence[int], verbatim: Vocabulary, markup: Markup) -> Prefill:
    """The prompt from the last sign of a new turn. A prompt without any is one turn."""
    start = max(len(prompt) - 1, 0)
    while start and prompt[start] not in markup.turn_tokens:
        start -= 1
    text = verbatim.decode(list(prompt[start:]))
    for opening in (markup.answer_opening, harmony.START):
        if opening and opening in text:
            text = text[text.rindex(opening) :]
    return Prefill(text, has_harmony_tokens=harmony.CHANNEL in markup.marker_tokens)


def _answer_opening(tokenizer: Tokenizer) -> str:
    messages = [{"role": "user", "content": _PLACEHOLDER_QUESTION}]
    try:
        rendered: str = tokenizer.pretrained.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # There may be no template. It is also a program, and can raise anything.
        return ""
    _, _, after_question = rendered.partition(_PLACEHOLDER_QUESTION)
    before_reasoning = OPENING_MARKER.split(after_question)[0]
    return before_reasoning.rstrip()
