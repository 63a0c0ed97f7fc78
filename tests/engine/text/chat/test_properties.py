"""What holds for any conversation, with any template that is legitimate."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.text.chat.prompting import LEGITIMATE, MARKERS, SPECIAL, chat, front_end

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
FRAGMENTS = [
    "a",
    "user",
    "Hi",
    " ",
    "\n\n",
    "\r\n",
    '"',
    "\\",
    "é",
    "ß",
    "\u0131",
    "🦊",
    "7",
    "/no_think",
    "{{",
    "<table>",
    "<|",
]
ROLES = {"system": "system", "user": "user", "assistant": "assistant", "Human": "user", "gpt": "assistant"}
TEMPLATES = st.sampled_from(sorted(LEGITIMATE))


def conversations(fragments):
    pieces = st.sampled_from(fragments) | st.characters(codec="utf-8", exclude_characters="<")
    texts = st.lists(pieces, max_size=5).map("".join)
    return st.lists(st.tuples(st.sampled_from(sorted(ROLES)), texts), min_size=1, max_size=4)


@seeded
@given(TEMPLATES, conversations(FRAGMENTS))
def test_text_without_control_tokens_is_tokenised_as_transformers_does_and_raises_no_alarm(template, pairs):
    front = front_end(LEGITIMATE[template])
    request = front.resolve(chat(*pairs), add_generation_prompt=True)
    standard = chat(*((ROLES[role], text) for role, text in pairs))
    expected = front.pretrained.apply_chat_template(standard, add_generation_prompt=True, return_dict=False)
    assert (list(request.spec.prompt), request.warnings) == (expected, ())


@seeded
@given(TEMPLATES, conversations([*SPECIAL[:4], *MARKERS, "<|", "end", "|>", "<", '"', "é"]))
def test_no_text_adds_a_special_token_and_the_rendered_prompt_is_what_the_tokens_say(template, pairs):
    front = front_end(LEGITIMATE[template])
    request = front.resolve(chat(*pairs))
    harmless = front.resolve(chat(*((role, "a" if text.strip() else text) for role, text in pairs)))
    assert [token for token in front.added_tokens(request) if token in SPECIAL] == front.added_tokens(harmless)
    assert front.pretrained.decode(request.spec.prompt) == request.rendered_prompt


@seeded
@given(TEMPLATES, conversations(["a", "é", "🦊", " ", "<|end|>"]), st.integers(1, 40), st.integers(120, 300))
def test_a_cut_chat_fits_and_keeps_its_markers_and_some_of_every_message(template, pairs, repeats, limit):
    front = front_end(LEGITIMATE[template])
    messages = chat(*((ROLES[role], text * repeats) for role, text in pairs))
    request = front.resolve(messages, truncate_prompt_tokens=limit)
    seen = request.seen_prompt or messages
    assert len(request.spec.prompt) <= limit
    assert front.added_tokens(request) == front.added_tokens(front.resolve(chat(*pairs)))
    assert [bool(m["content"].strip()) for m in seen] == [bool(m["content"].strip()) for m in messages]
    assert bool(request.truncated_tokens) == (list(seen) != messages)
    assert front.resolve(list(seen)).spec.prompt == request.spec.prompt
