"""`Client.generate`, its `await` form, and Pydantic classes as `response_format`."""

import asyncio
from pathlib import Path
from typing import Literal

import pandas
import pytest
from pydantic import BaseModel

from producer import InputError

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


class Grade(BaseModel):
    mark: Literal["good", "bad"]


class Review(BaseModel):
    grade: Grade
    is_final: bool


def names_of_runs(client):
    return {run.name for run in client.runs()}


def test_results_come_in_the_order_of_the_prompts_whatever_their_kind(client):
    before = names_of_runs(client)
    chat = [{"role": "user", "content": "Hi"}]
    prompts = [{"prompt": "slow", "max_tokens": 60}, "text", chat, [5, 6, 7], {"prompt": [10**6]}]
    results = client.generate(prompts, max_tokens=2, ignore_eos=True)
    assert [result.input for result in results[1:4]] == [{"prompt": "text"}, {"messages": chat}, {"prompt": [5, 6, 7]}]
    assert [result.usage.completion_tokens for result in results] == [60, 2, 2, 2, 0]
    assert results[-1].status == "failed"
    assert names_of_runs(client) == before


def test_a_column_a_table_and_a_file_are_prompts_too(client):
    frame = pandas.DataFrame({"word": ["a", "b"]})
    Path("words.jsonl").write_text('{"word": "a"}\n{"word": "b"}\n')
    assert [result.input["prompt"] for result in client.generate(frame["word"], max_tokens=1)] == ["a", "b"]
    for rows in (frame, Path("words.jsonl")):
        results = client.generate(rows, template="Say {{ word }}", max_tokens=1)
        assert [result.input["word"] for result in results] == ["a", "b"]
    with pytest.raises(InputError, match=r"For one prompt, pass \[text\]"):
        client.generate("words.jsonl")


def test_equal_calls_are_separate_samples_unless_they_have_a_name(client):
    def sample(**keywords):
        return client.generate(["Once"], temperature=1, max_tokens=20, ignore_eos=True, **keywords)[0].text

    assert sample() != sample()
    assert sample(seed=1) == sample(seed=1)
    assert sample(name="kept") == sample(name="kept")
    assert "kept" in names_of_runs(client)


def test_many_calls_can_be_awaited_beside_one_that_is_cancelled(client, caplog):
    before = names_of_runs(client)

    async def main():
        endless = [asyncio.create_task(client.agenerate(["endless"], **ENDLESS)) for _ in range(7)]
        calls = [client.agenerate(["a", "b"], choice=[str(number)]) for number in range(10)]
        answers = await asyncio.gather(*calls)
        for task in endless:
            task.cancel()
        await asyncio.wait(endless)
        assert all(task.cancelled() for task in endless)
        return [[result.text for result in results] for results in answers]

    assert asyncio.run(main()) == [[str(number)] * 2 for number in range(10)]
    kept = names_of_runs(client) - before
    assert [client.run(name).status().state for name in kept] == ["cancelled"] * 7
    assert all(name in caplog.text for name in kept)


def test_bad_prompts_raise_from_the_await_form_too(client):
    with pytest.raises(InputError, match="row 2"):
        asyncio.run(client.agenerate(["fine", {"no": "prompt"}]))


def test_a_pydantic_class_constrains_the_answers_and_parses_them(client):
    results = client.generate(["a", "b"], response_format=Review, temperature=1, max_tokens=300)
    assert [result.parsed for result in results] == [Review.model_validate_json(result.text) for result in results]
    (cut_off,) = client.generate(["a"], response_format=Review, max_tokens=2)
    assert cut_off.parsed is None
    assert len(client.preview([{"prompt": "a"}], response_format=Review)) == 1


def test_another_class_is_refused_by_name(client):
    with pytest.raises(InputError, match=r"The class dict .* pydantic\.BaseModel"):
        client.generate(["a"], response_format=dict)


def test_a_run_is_the_input_of_the_next_once_it_has_ended(client):
    first = client.enqueue([{"q": "a"}, {"q": "b"}], template="{{ q }}", choice=["yes"], n=2)
    results = client.generate(first, template="{{ q }} {{ text }}", turns="Sure?", choice=["ok"])
    found = [(result.custom_id, [message["content"] for message in result.messages]) for result in results]
    assert found[1:3] == [("1-1", ["a yes", "ok", "Sure?", "ok"]), ("2-0", ["b yes", "ok", "Sure?", "ok"])]
