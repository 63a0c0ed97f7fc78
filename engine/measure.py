"""What an engine would make of prompts, found without loading weights."""

from engine.config import EngineConfig, ModelInfo
from engine.model.loading.checkpoint import Checkpoint
from engine.model.loading.support import context_tokens
from engine.options import Options
from engine.prompts import Prompt, Turns
from engine.text.request import resolve
from engine.text.tokenizer import Tokenizer


class Measure:
    def __init__(self, config: EngineConfig) -> None:
        checkpoint = Checkpoint(config)
        self._tokenizer = Tokenizer(config)
        self.context_tokens = context_tokens(config.model, checkpoint.config, config.max_model_len)
        self._model = ModelInfo(
            revision=checkpoint.revision,
            vocab_size=checkpoint.vocab_size,
            context_tokens=self.context_tokens,
            eos_token_ids=checkpoint.eos_token_ids(),
            defaults=checkpoint.defaults(),
        )

    def tokens(self, prompt: Prompt, options: Options) -> tuple[int, int]:
        """The prompt's, and the most that the job could generate. Raises RequestError as an engine would."""
        answers = options.n
        if isinstance(prompt, Turns):  # The answers are not known yet, so they count as empty.
            answers = len(prompt.questions)
            prompt = prompt.chat([""] * (answers - 1))
        spec = resolve(0, prompt, options, self._tokenizer, self._model).spec
        return len(spec.prompt), spec.max_tokens * answers
