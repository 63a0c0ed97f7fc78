"""Structured outputs: JSON schemas, regular expressions, choices and grammars."""

import json
import re

import jsonschema

from engine.model.sampling.logits_processors import mask_timing
from tests.models import EOS, byte_tokenizer, handed_back

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
VOTES = {"type": "array", "items": {"enum": ["yes", "nö", None]}, "minItems": 1, "maxItems": 3}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def follows(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


KINDS = [
    (with_schema(PERSON), follows(PERSON)),
    ({"structured_outputs": {"json": VOTES}, "min_tokens": 50, "ignore_eos": True}, follows(VOTES)),
    ({"response_format": {"type": "json_object"}, "logit_bias": {3: 5, 94: 6}}, follows({"type": "object"})),
    ({"regex": r"[0-9]{3}-[a-c]+", "logprobs": 2}, re.compile(r"[0-9]{3}-[a-c]+").fullmatch),
    ({"choice": ['a "b"', "🦊", "a"]}, ['a "b"', "🦊", "a"].__contains__),
    ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ({}, None),
    ({"repetition_penalty": 1.2}, None),
]


def test_of_200_mixed_jobs_every_constrained_one_that_stops_is_valid(engine):
    handles = [engine.submit(f"job {i}", seed=i, max_tokens=70, **KINDS[i % 8][0]) for i in range(200)]
    for kind, (options, is_valid) in enumerate(KINDS):
        results = [handle.result() for handle in handles[kind::8]]
        if is_valid:
            stopped = [result.text for result in results if result.finish_reason == "stop"]
            assert stopped and all(map(is_valid, stopped)), options
            assert {result.finish_reason for result in results} <= {"stop", "length"}
        else:
            assert (
                results[0].choices == engine.submit(f"job {kind}", seed=kind, max_tokens=70, **options).result().choices
            )


def test_a_model_that_favours_white_space_still_ends_and_a_cut_says_length(engine):
    spaces = dict.fromkeys(byte_tokenizer().encode(" \n\t\r", add_special_tokens=False), 100)
    loose = {**VOTES, "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}}
    whole, cut = (engine.submit("a", logit_bias=spaces, max_tokens=n, **with_schema(loose)).result() for n in (60, 2))
    assert (whole.finish_reason, cut.finish_reason) == ("stop", "length")
    assert follows(VOTES)(whole.text)


def test_a_hand_back_keeps_the_place_in_the_grammar(engine):
    assert re.fullmatch("[ab]{150}c", handed_back(engine, "a", {"regex": "[ab]{150}c", "n": 2}).choices[1].text)


def test_a_constraint_that_the_vocabulary_cannot_meet_fails_its_job_alone(engine):
    bad, good = engine.submit("a", guided_grammar="start: <no_such_token>"), engine.submit("a", choice=["b"])
    assert (bad.result().finish_reason, good.result().text) == ("error", "b")
    assert "no_such_token" in str(bad.result().error)


def test_the_grammar_waits_while_the_model_thinks(engine):
    spelled = byte_tokenizer().encode("<think>so</think>", add_special_tokens=False)
    options = {"choice": ["yes"], "split_reasoning": True}
    thinking = engine.submit(spelled[:7], logit_bias={EOS: 100}, max_tokens=9, **options).result()
    assert (thinking.text, thinking.finish_reason) == ("", "length")
    done = handed_back(engine, tuple(spelled[:7]), options, so_far=tuple(spelled[7:])).choices[0]
    assert (done.reasoning, done.text, done.finish_reason) == ("so", "yes", "stop")


def test_a_job_whose_masks_are_slow_fails_alone(engine, monkeypatch):
    monkeypatch.setattr(mask_timing, "FREE_SECONDS_PER_MASK", 0.002)
    monkeypatch.setattr(mask_timing, "MAX_EXTRA_SECONDS", 0.05)
    monkeypatch.setattr(mask_timing, "_SLOW_SECONDS_BEFORE_TIMING", 0)
    ambiguous = "start: s\ns: s s s | s s | /[a-z]/"
    slow = engine.submit("a", guided_grammar=ambiguous, n=2, logit_bias={EOS: -100}, max_tokens=150)
    good = engine.submit("a", regex="[ab]{60}")
    assert slow.result().error.code == "invalid_constraint"
    assert "takes too long" in slow.result().error.message
    assert re.fullmatch("[ab]{60}", good.result().text)
