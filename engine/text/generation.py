"""One job as its caller sees it: the loop's tokens in, events out."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.messages import Ended, Submit
from engine.errors import EngineError
from engine.results import Delta, Result, Snapshot, Suspended, Usage
from engine.text.detokenizer import Vocabulary
from engine.text.output import Output

Event = Delta | Result | Suspended | EngineError
Listener = Callable[[Event], None]
"""Gets deltas, then one event of another kind. It runs on the engine's reader thread, and must not block."""


class Generation:
    def __init__(
        self, spec: Submit, stops: tuple[str, ...], vocabulary: Vocabulary, listener: Listener, resume: Snapshot | None
    ) -> None:
        self.listener = listener
        self.suspending = False
        self._resume = resume
        self._outputs = [Output(index, spec, stops, vocabulary) for index, _ in spec.choices]
        if resume:
            # The text of these tokens was given out before the job was suspended.
            for output, tokens in zip(self._outputs, resume.token_ids, strict=True):
                for token in tokens:
                    output.add(token)
            choices = tuple((o.index, tuple(o.token_ids)) for o in self._outputs if not o.finish_reason)
            spec = replace(spec, choices=choices, elapsed_s=resume.elapsed_s)
        self.spec, self.resumed_tokens = spec, self.completion_tokens

    @property
    def completion_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self._outputs)

    def add(self, index: int, token: int) -> bool:
        """Return whether the token completed a stop string, which the loop cannot see."""
        output = self._outputs[index]
        if output.finish_reason:
            return False
        if delta := output.add(token):
            self.listener(delta)
        return output.stops.stopped

    def end(self, ended: Ended, revision: str) -> None:
        first = self._resume if self._resume and self._resume.time_to_first_token_s is not None else ended
        unfinished = [output for output in self._outputs if not output.finish_reason]
        suspended = bool(unfinished) and self.suspending and ended.cause == "aborted"
        for output in () if suspended else unfinished:
            if delta := output.finish("timeout" if ended.cause == "timeout" else "cancelled"):
                self.listener(delta)
        prompt, completion = len(self.spec.prompt), self.completion_tokens
        usage = Usage(prompt, completion, prompt + completion, first.cached_tokens, first.time_to_first_token_s)
        result = Result(tuple(output.choice() for output in self._outputs), usage, self.spec.sampling.seed)
        if suspended:
            tokens = tuple(choice.token_ids for choice in result.choices)
            snapshot = Snapshot(revision, tokens, ended.elapsed_s, first.cached_tokens, first.time_to_first_token_s)
            self.listener(Suspended(snapshot, result))
        else:
            self.listener(result)
