"""A prompt gets its special tokens once, and its request says what the model sees."""

import pytest
from tokenizers import processors

from engine import RequestError
from engine.config import EngineConfig
from engine.options import parse_options
from engine.prompts import parse_prompt
from engine.token_counter import TokenCounter
from tests.engine.text.chat.prompting import PLAIN, FrontEnd, chat, front_end
from tests.models import BOS, EOS, byte_tokenizer

A = byte_tokenizer().convert_tokens_to_ids("a")


@pytest.mark.parametrize(
    ("prompt", "add_special_tokens", "text"),
    [
        ("a", None, "<s>a"),
        ("<s>a", None, "<s>a"),
        ("<s>a", True, "<s>a"),
        ("<s><s>a", None, "<s><s>a"),
        ("a", False, "a"),
        ("", False, "<s>"),
        ([A], None, "a"),
        ([A], True, "<s>a"),
        ([BOS, A], True, "<s>a"),
        (chat(("user", "a")), None, "<|go|>user:a<|end|><|go|>assistant:"),
        (chat(("user", "a")), True, "<s><|go|>user:a<|end|><|go|>assistant:"),
    ],
)
def test_bos_is_added_as_asked_and_never_doubled(prompt, add_special_tokens, text):
    front = front_end()
    request = front.resolve(prompt, add_special_tokens=add_special_tokens)
    assert (request.rendered_prompt, request.seen_prompt) == (text, None)
    assert list(request.spec.prompt) == front.pretrained.encode(text, add_special_tokens=False)


def test_a_template_that_writes_bos_gets_no_second_one():
    assert front_end("<s>" + PLAIN).text(chat(("user", "a")), add_special_tokens=True).startswith("<s><|go|>")


def test_a_tokenizer_that_adds_eos_still_does():
    pretrained = byte_tokenizer()
    special_tokens = [("<s>", BOS), ("</s>", EOS)]
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, special_tokens)
    request = FrontEnd(pretrained).resolve("<s>a")
    assert (request.spec.prompt, request.rendered_prompt) == ((BOS, A, EOS), "<s>a</s>")


def test_a_raw_prompt_that_was_cut_is_reported_as_the_model_saw_it():
    request = front_end().resolve("abcdef", truncate_prompt_tokens=3)
    assert (request.rendered_prompt, request.seen_prompt, request.truncated_tokens) == ("def", "def", 4)


def test_a_token_outside_the_vocabulary_is_refused_before_it_is_decoded():
    with pytest.raises(RequestError, match="outside the model's vocabulary"):
        front_end().resolve([-1])


def test_a_prompt_is_described_without_the_weights(tiny):
    prompt = parse_prompt(chat(("human", "abcdefgh"), ("gpt", "Hi")))
    description = TokenCounter(EngineConfig(tiny)).describe(prompt, parse_options({"truncate_prompt_tokens": 36}))
    assert description == (36, "<s>user: abgh\nassistant: Hi\nassistant:", 4, ("already_answered",))
