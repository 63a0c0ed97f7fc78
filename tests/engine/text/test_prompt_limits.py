"""A prompt that is far too long or too complex fails without being worked through, or is cut if it asks for that."""

import pytest

from engine import limits
from engine.errors import RequestError
from engine.options import Options
from engine.prompts import Chat, Continuation
from engine.text import long_texts
from engine.text.chat import encoder
from tests.engine.fake_time import FakeTime
from tests.engine.text.chat.prompting import CONTEXT, PLAIN, chat, each_message, front_end, turn

LONG = "First. " + "word " * 400_000 + "Last."


@pytest.fixture
def tokenised_lengths(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths = []

    def encode_within_context(text, encode, context_tokens):
        def measured_encode(part):
            lengths.append(len(part))
            return encode(part)

        return long_texts.encode_within_context(text, measured_encode, context_tokens)

    for module in ("engine.text.tokenizer", "engine.text.chat.encoder"):
        monkeypatch.setattr(f"{module}.encode_within_context", encode_within_context)
    return lengths


@pytest.mark.parametrize(
    "prompt",
    [
        LONG,
        Chat(tuple(chat(("user", LONG)))),
        Chat(tuple(chat(("user", f"{LONG}<|end|>")))),
        Continuation("s", (5, 6), LONG),
        Continuation("s", (5, 6), Chat(tuple(chat(("user", LONG))))),
    ],
    ids=["text", "chat", "control token", "step", "step with messages"],
)
@pytest.mark.parametrize("options", [{}, {"truncate_prompt_tokens": 10**6}])
def test_a_prompt_far_beyond_the_context_is_refused_from_its_end(tokenised_lengths, prompt, options):
    with pytest.raises(RequestError, match=r"about (199|200)\d{4} tokens") as refusal:
        front_end().processor.resolve(0, prompt, Options(**options))
    assert refusal.value.code == "context_length_exceeded"
    assert 0 < sum(tokenised_lengths) < 100_000


@pytest.mark.parametrize("make_prompt", [str, lambda text: chat(("system", "Be kind."), ("user", text))])
def test_such_a_prompt_is_cut_as_a_shorter_one_is(tokenised_lengths, make_prompt):
    long = front_end().resolve(make_prompt(LONG), truncate_prompt=True)
    assert 0 < sum(tokenised_lengths) < 100_000
    short = front_end().resolve(make_prompt(LONG[:5002] + LONG[-5005:]), truncate_prompt=True)
    assert long.spec.prompt == short.spec.prompt
    assert long.truncated_tokens == pytest.approx(len(LONG) - CONTEXT // 2, rel=0.01)
    assert (long.warnings, short.warnings) == (("truncated_tokens_estimated",), ())


def test_a_long_text_that_fits_the_context_is_tokenised_whole():
    encoded = long_texts.encode_within_context(LONG, lambda text: tuple(map(len, text.split())), 400_003)
    assert (len(encoded.tokens), encoded.unread_tokens) == (400_002, 0)


def test_a_text_with_next_to_no_tokens_is_limited_in_bytes():
    with pytest.raises(RequestError, match="2,000,000 bytes"):
        long_texts.encode_within_context(" " * 3_000_000, lambda text: (), CONTEXT)


@pytest.mark.parametrize(
    ("messages", "options", "limit"),
    [
        (chat(("user", "a")) * 50_001, {}, "50,000"),
        (chat(("user", "a")), {"tools": [{"enum": [1] * 500_000}]}, "500,000 JSON values"),
        (chat(("user", "a")), {"n": 99, "logit_bias": dict.fromkeys(range(50_000), 1)}, "4,194,304"),
        (chat(("user", "a")) * 99, {"chat_template_kwargs": {"note": "a" * 10**6}}, "20,000,000 characters"),
    ],
    ids=["messages", "values", "biases", "rendered"],
)
def test_a_stored_job_past_a_limit_of_size_is_refused(messages, options, limit):
    processor = front_end(each_message("{{ note }}" + turn())).processor
    with pytest.raises(RequestError, match=limit):
        processor.resolve(0, Chat(tuple(messages)), Options(**options))


def test_a_row_that_makes_the_chat_template_slow_fails_and_leaves_no_trace(monkeypatch):
    loops = "{% for a in range(k or 0) %}{% for b in range(k) %}{% endfor %}{% endfor %}"
    model = front_end(loops + PLAIN)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="longer than the limit") as refusal:
        patch.setattr(encoder, "_MAX_SECONDS", 0.02)
        model.text(chat(("user", "Hi")), chat_template_kwargs={"k": 3000})
    assert refusal.value.code == "chat_template"
    assert model.text(chat(("user", "Hi"))) == front_end().text(chat(("user", "Hi")))


def test_tokenising_does_not_count_towards_the_time_of_a_chat(monkeypatch):
    clock = FakeTime()
    monkeypatch.setattr(limits, "time", clock)

    def slow_encode(text):
        for _ in range(3):
            clock.seconds += 10
            limits.check_time()
        return (1,)

    with encoder.chat_limits():
        for text in ("Short.", "Short.", LONG[:200_000]):
            assert long_texts.encode_within_context(text, slow_encode, CONTEXT).tokens == (1,)
            limits.check_time()


def test_a_job_whose_result_must_be_too_large_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr("engine.text.request.MAX_RESULT_TOKENS", 1000)
    assert front_end().resolve("a", n=10, max_tokens=200)
    with pytest.raises(RequestError) as refusal:
        front_end().resolve("a", n=10, max_tokens=200, ignore_eos=True)
    assert refusal.value.code == "result_too_large"
