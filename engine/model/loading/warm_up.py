"""Steps that run at the start, so that no job waits for a compiler and the KV cache leaves room for the largest."""

from engine.core.messages import LogitsOptions, Sampling, Submit
from engine.core.step import ProcessedSlot, Step, StepDraft
from engine.model.paged.runner import Limits, PagedRunner

_SAMPLING = Sampling(temperature=1, top_k=50, top_p=0.9, seed=0)


def warm_up(runner: PagedRunner, limits: Limits) -> None:
    """The two steps between them launch every variant of every kernel.

    Attention splits the keys of a thin batch and not of a full one. The sampler gets float32 logits
    for rows with logits processors, and the model's own dtype for the others.
    """
    for step in (worst_step(limits), _one_token_step()):
        runner.sample(step, runner.forward(step))()


def worst_step(limits: Limits) -> Step:
    """The most tokens and the most samples at once, all with log-probabilities. Its results mean nothing."""
    draft = StepDraft()
    logits_options = LogitsOptions(top_logprobs=1)
    spec = Submit(0, (0,), (), _SAMPLING, 1, frozenset(), logits_options=logits_options)
    sequences = min(limits.sequences, limits.step_tokens)
    for slot in range(sequences):
        later_sequences = sequences - slot - 1
        _add_sequence(draft, slot, min(limits.context_tokens, limits.step_tokens - draft.size - later_sequences))
        draft.steered.append(ProcessedSlot(slot, spec, logits_options, slot, spec.prompt))
    return draft.freeze()


def _one_token_step() -> Step:
    draft = StepDraft(released=[0])
    _add_sequence(draft, 0, 1)
    return draft.freeze()


def _add_sequence(draft: StepDraft, slot: int, length: int) -> None:
    draft.admitted.append((slot, _SAMPLING, slot))
    draft.add_tokens(slot, 0, [0] * length)
    draft.add_logits()
    draft.add_sample(slot)
