"""transformers' `generate`, as a peer."""

from typing import Any

from benchmarks.throughput.peers.base import PeerSettings
from benchmarks.workloads import Job

_BATCH_SIZE = 32
_PADDING = -1


class Transformers:
    """It runs at its best, on static batches of choices with similar output lengths."""

    def __init__(self, settings: PeerSettings) -> None:
        import torch
        import transformers

        torch.set_num_threads(settings.threads)
        dtype = "auto" if settings.mode == "default" else settings.mode
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype)
        self.version: str = transformers.__version__
        self.precision = str(self._model.dtype).removeprefix("torch.")

    def cold_start(self, jobs: list[Job]) -> None:
        """It has no prefix cache."""

    def generate(self, jobs: list[Job]) -> int:
        choices = []
        for job in jobs:
            choices += [job] * job.n
        choices.sort(key=lambda choice: choice.max_tokens)
        for start in range(0, len(choices), _BATCH_SIZE):
            self._generate_batch(choices[start : start + _BATCH_SIZE])
        return sum(choice.max_tokens for choice in choices)

    def release(self) -> None:
        """It keeps nothing but the weights."""

    def _generate_batch(self, batch: list[Job]) -> None:
        import torch
        from torch.nn.utils.rnn import pad_sequence

        longest = batch[-1]
        prompts = [torch.tensor(job.prompt) for job in batch]
        token_ids = pad_sequence(prompts, batch_first=True, padding_value=_PADDING, padding_side="left")
        sampling = {}
        if longest.temperature:
            sampling = {"temperature": longest.temperature, "top_p": longest.top_p, "top_k": 0}
        self._model.generate(
            token_ids.clamp(min=0),
            attention_mask=token_ids != _PADDING,
            max_new_tokens=longest.max_tokens,
            min_new_tokens=longest.max_tokens,
            do_sample=bool(sampling),
            **sampling,
        )
