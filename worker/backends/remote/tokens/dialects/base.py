"""`TokenDialect`, what the backend needs of each kind of server, and the rules that several kinds share."""

from collections.abc import Iterable
from typing import Any, Protocol

from engine.errors import RequestError
from engine.results import SavedScore
from worker.backends.remote.client.errors import ServerUnavailableError
from worker.backends.remote.job_options import unsupported_option
from worker.backends.remote.tokens.segment import Segment, ServerSubmit, Update

_IMPOSSIBLE_LOGPROB = -9999.0


class EventReader(Protocol):
    """Reads the answer to one request."""

    def read(self, event: dict[str, Any]) -> Update:
        """Raises ServerUnavailableError if the request must be made again, and RequestError if that is of no use."""


class TokenDialect(Protocol):
    """One server. Creating it asks the server about itself, and raises TokensUnavailableError if it gives no ids."""

    name: str
    url: str
    """Where the requests for tokens go."""
    context_tokens: int
    max_choices_per_request: int
    first_choice_leads: bool
    """Whether a job's other choices wait for the first one's prompt, so that they find it in the prefix cache."""

    def detokenize(self, tokens: list[int]) -> str:
        """Ask the server for the text of some tokens, including the special ones."""

    def check(self, spec: ServerSubmit) -> tuple[str, ...]:
        """Raise RequestError for an option that the server would not honour. Return the codes of any warnings."""

    def keeps_penalties(self, spec: ServerSubmit) -> bool:
        """Whether the job's penalties still act as they should when its earlier output is sent as part of a prompt."""

    def body(self, segment: Segment) -> dict[str, Any]:
        """The request. It has every sampling value, so that none of the server's defaults applies."""

    def reader(self, segment: Segment) -> EventReader: ...


def output_penalty(spec: ServerSubmit) -> str | None:
    """The name of a penalty that the job has and that counts only the output, if there is one."""
    if spec.logits.presence_penalty:
        return "presence_penalty"
    if spec.logits.frequency_penalty:
        return "frequency_penalty"
    return None


def check_own_eos(spec: ServerSubmit, model_eos: frozenset[int], server_name: str) -> None:
    """Refuse what a server cannot do because its constraints and its `min_tokens` always act on the model's EOS."""
    constraint = spec.logits.constraint
    if constraint and model_eos != frozenset(constraint.eos_token_ids):
        raise unsupported_option("eos_token_id", server_name, "it cannot end a constrained answer there, so remove it")
    if spec.logits.min_tokens and spec.ending_token_ids and not model_eos <= spec.ending_token_ids:
        advice = "it would ban the model's own EOS tokens too, so remove it, or remove ignore_eos and eos_token_id"
        raise unsupported_option("min_tokens", server_name, advice)


def is_greedy(spec: ServerSubmit) -> bool:
    """Whether only the likeliest token can be chosen. Servers refuse a `top_p` of 0, which means the same."""
    return spec.sampling.temperature == 0 or spec.sampling.top_p == 0


def score_of(logprob: float | None, alternatives: Iterable[tuple[int, float | None]], count: int) -> SavedScore:
    """A token's score with the `count` likeliest alternatives. JSON has no infinity, so a server may write null."""
    ranked = sorted(((token, _finite(value)) for token, value in alternatives), key=lambda pair: -pair[1])[:count]
    return _finite(logprob), tuple(token for token, _ in ranked), tuple(value for _, value in ranked)


def check_prompt_length(server_name: str, counted: int, segment: Segment) -> None:
    """Fail a job whose prompt the server has cut or added to."""
    if counted != segment.prompt_length:
        raise RequestError(
            f"{server_name} was sent a prompt of {segment.prompt_length} tokens, but it used {counted}; switch off any"
            " setting with which the server changes prompts",
            "server_error",
        )


def miscounted(server_name: str) -> ServerUnavailableError:
    return ServerUnavailableError(f"{server_name} has sent other tokens than it says that it has generated.")


def _finite(logprob: float | None) -> float:
    if logprob is None:
        return _IMPOSSIBLE_LOGPROB
    return max(logprob, _IMPOSSIBLE_LOGPROB)
