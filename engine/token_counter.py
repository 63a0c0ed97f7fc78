"""Counts the tokens of prompts exactly as an engine would, without loading the model's weights."""

from typing import NamedTuple

from engine.config import EngineConfig, ModelInfo
from engine.model.loading.checkpoint import Checkpoint
from engine.model.loading.model_config import context_tokens
from engine.options import Options
from engine.prompts import Prompt, Turns
from engine.text.input_processor import InputProcessor
from engine.text.tokenizer import Tokenizer


class TokenCounts(NamedTuple):
    """The size of one job."""

    prompt_tokens: int
    max_completion_tokens: int
    """The most that the job could generate, over all its choices or turns."""


class TokenCounter:
    """Counts tokens with a model's tokenizer and configuration."""

    def __init__(self, config: EngineConfig) -> None:
        checkpoint = Checkpoint(config)
        tokenizer = Tokenizer(config)
        self.context_tokens = context_tokens(config.model, checkpoint.config, config.max_model_len)
        model = ModelInfo(
            revision=checkpoint.revision,
            vocab_size=checkpoint.vocab_size,
            context_tokens=self.context_tokens,
            eos_token_ids=checkpoint.eos_token_ids(),
            defaults=checkpoint.defaults(),
        )
        self._input_processor = InputProcessor(tokenizer, model)

    def tokens(self, prompt: Prompt, options: Options) -> TokenCounts:
        """Count one job's tokens. Raises RequestError if an engine would refuse the job."""
        answers = options.n
        if isinstance(prompt, Turns):
            answers = len(prompt.questions)
            earlier_answers = [""] * (answers - 1)  # They are not known yet, so they count as empty.
            prompt = prompt.chat(earlier_answers)
        spec = self._input_processor.resolve(job_id=0, prompt=prompt, given=options).spec
        return TokenCounts(len(spec.prompt), spec.max_tokens * answers)
