"""One job as its caller sees it: the loop's tokens in, events out."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.messages import Ended, Note, Scores, Submit
from engine.errors import EngineError, RequestError
from engine.results import Delta, FinishReason, Result, Snapshot, Suspended, Usage, status_of
from engine.text.logprobs import LogprobsCollector
from engine.text.output import Output, OutputWithTokens
from engine.text.request import ResolvedRequest
from engine.text.tokenizer import Tokenizer

Event = Delta | Result | Suspended | EngineError
Listener = Callable[[Event], None]
"""Gets deltas, then one event of another kind. It runs on the engine's reader thread, and must not block."""


class Generation:
    def __init__(
        self, request: ResolvedRequest, tokenizer: Tokenizer, listener: Listener, resume: Snapshot | None
    ) -> None:
        self.listener, self._tokenizer = listener, tokenizer
        self.suspending = self.aborting = False
        self._begin(request, resume)
        self.resumed_tokens = self.completion_tokens

    def _begin(self, request: ResolvedRequest, resume: Snapshot | None) -> None:
        if resume and max(map(len, resume.token_ids)) > request.spec.max_tokens:  # This engine's context is shorter.
            resume = None
        self._request, self._resume, spec = request, resume, request.spec
        self._error: RequestError | None = None
        kind = OutputWithTokens if request.options.return_token_ids else Output
        self._outputs = {index: kind(index, request, self._tokenizer) for index, _ in spec.choices}
        saved = zip(self._outputs, resume.scores if resume else (), strict=False)
        self._logprobs = LogprobsCollector(spec.prompt, self._tokenizer.verbatim, saved)
        if resume:
            # The text of these tokens was given out before the job was suspended. A beam search starts over.
            for output, tokens in zip(self._outputs.values(), resume.token_ids, strict=True):
                for token in () if spec.beams else tokens:
                    output.add(token)
            choices = tuple((o.index, tuple(o.token_ids)) for o in self._unfinished())
            spec = replace(spec, choices=choices, elapsed_s=resume.elapsed_s)
        self.spec = spec

    @property
    def completion_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self._outputs.values())

    def add(self, index: int, token: int) -> bool:
        """Return whether the token completed a stop string, which the loop cannot see."""
        output = self._outputs[index]
        if output.finish_reason:
            return False
        if delta := output.add(token):
            self.listener(delta)
        return output.stops.stopped

    def note(self, note: Note) -> bool:
        """Return whether the job has failed, and must be taken out of the loop."""
        if isinstance(note, Scores):
            self._logprobs.add(note)
        elif not self._outputs[note.choice].finish_reason:
            self._error = RequestError(note.message, "invalid_constraint")
            self._finish("error")
        return self._error is not None

    def end(self, ended: Ended, revision: str) -> Submit | None:
        """Return what the loop is to do next for this job, if anything."""
        first = self._resume if self._resume and self._resume.time_to_first_token_s is not None else ended
        suspended = self.suspending and ended.cause == "aborted" and self._unfinished()
        if not suspended:
            self._finish("timeout" if ended.cause == "timeout" else "cancelled")
        result = self._result(revision, first.cached_tokens, first.time_to_first_token_s)
        if not suspended:
            self.listener(result)
            return None
        tokens = tuple(choice.token_ids or () for choice in result.choices)
        scores = tuple(
            self._logprobs.saved(c.index, len(c.token_ids or ())) for c in result.choices if c.logprobs is not None
        )
        snapshot = Snapshot(revision, tokens, ended.elapsed_s, first.cached_tokens, first.time_to_first_token_s, scores)
        self.listener(Suspended(snapshot, result))
        return None

    def _unfinished(self) -> list[Output]:
        return [output for output in self._outputs.values() if not output.finish_reason]

    def _finish(self, reason: FinishReason) -> None:
        for output in self._unfinished():
            if delta := output.finish(reason):
                self.listener(delta)

    def _result(self, revision: str, cached_tokens: int, time_to_first_token_s: float | None) -> Result:
        options, prompt = self._request.options, self.spec.prompt
        choices = tuple(
            output.choice(self._logprobs.of_choice(output.index, output.token_ids) if options.wants_logprobs else None)
            for output in self._outputs.values()
        )
        completion = sum(len(choice.token_ids or ()) for choice in choices)
        return Result(
            choices,
            Usage(len(prompt), completion, len(prompt) + completion, cached_tokens, time_to_first_token_s),
            self.spec.sampling.seed,
            prompt_token_ids=prompt if options.return_token_ids else None,
            prompt_logprobs=None if options.prompt_logprobs is None else self._logprobs.of_prompt(),
            truncated_tokens=self._request.truncated_tokens,
            error=self._error,
            status=status_of(choices, self._error),
            revision=revision,
        )
