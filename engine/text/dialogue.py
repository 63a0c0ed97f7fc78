"""A job of several turns. Each is a job to the step loop, which finds the last one's blocks in its cache."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.messages import Ended, Submit
from engine.errors import RequestError
from engine.prompts import Chat, Turns
from engine.results import Delta, Result, Snapshot, Suspended, Turn, Usage
from engine.text.generation import Event, Generation, Listener
from engine.text.request import ResolvedRequest
from engine.text.tokenizer import Tokenizer


class Dialogue(Generation):
    """Its text and its deltas are those of the last answer."""

    def __init__(
        self,
        turns: Turns,
        resolve: Callable[[Chat], ResolvedRequest],
        tokenizer: Tokenizer,
        listener: Listener,
        resume: Snapshot | None,
    ) -> None:
        self._turns, self._resolve, self._outer = turns, resolve, listener
        self._answered = list(resume.turns) if resume else []
        self._turn_result: Result | None = None
        super().__init__(self._request_of_turn(), tokenizer, self._hear, resume)

    @property
    def completion_tokens(self) -> int:
        return super().completion_tokens + sum(turn.usage.completion_tokens for turn in self._answered)

    def end(self, ended: Ended, revision: str) -> Submit | None:
        super().end(ended, revision)
        result, self._turn_result = self._turn_result, None
        if result is None:
            return None
        if not self._is_last() and result.finish_reason in ("stop", "length"):
            self._answered.append(Turn(result.text, result.finish_reason, result.usage))
            try:
                self._begin(self._request_of_turn(), None)
                return replace(self.spec, elapsed_s=ended.elapsed_s, urgent=True)
            except RequestError as error:
                self._answered.pop()
                choice = replace(result.choices[0], finish_reason="error")
                result = replace(result, choices=(choice,), error=error, status="failed")
        if not self._is_last() and result.text:
            self._outer(Delta(0, 0, result.text))
        self._outer(self._whole(result))
        return None

    def _is_last(self) -> bool:
        return len(self._answered) + 1 == len(self._turns.questions)

    def _request_of_turn(self) -> ResolvedRequest:
        request = self._resolve(self._turns.chat([turn.text for turn in self._answered]))
        return replace(request, spec=replace(request.spec, keeps_tail=True))

    def _hear(self, event: Event) -> None:
        if isinstance(event, Result):
            self._turn_result = event
        elif isinstance(event, Suspended):
            self._outer(Suspended(replace(event.snapshot, turns=tuple(self._answered)), self._whole(event.partial)))
        elif self._is_last() or not isinstance(event, Delta):
            self._outer(event)

    def _whole(self, result: Result) -> Result:
        """The result of the dialogue, from that of its last turn."""
        asked = self._turns.chat([turn.text for turn in self._answered]).messages
        (choice,), usages = result.choices, [*(turn.usage for turn in self._answered), result.usage]
        if choice.finish_reason == "stop" and any(turn.finish_reason == "length" for turn in self._answered):
            choice = replace(choice, finish_reason="length")
        counts = [(u.prompt_tokens, u.completion_tokens, u.total_tokens, u.cached_tokens) for u in usages]
        prompt, completion, total, cached = map(sum, zip(*counts, strict=True))
        usage = Usage(prompt, completion, total, cached, usages[0].time_to_first_token_s)
        messages = (*asked, {"role": "assistant", "content": choice.text})
        return replace(result, choices=(choice,), usage=usage, messages=messages)
