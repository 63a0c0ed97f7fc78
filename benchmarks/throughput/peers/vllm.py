"""vLLM's CPU backend, as a peer."""

import os

from benchmarks.throughput.peers.base import PeerSettings
from benchmarks.workloads import Job

_CONTEXT_TOKENS = 2048


class Vllm:
    """It is bound to the first cores that this process may use. In the mode "default", it chooses its own dtype."""

    def __init__(self, settings: PeerSettings) -> None:
        cores = sorted(os.sched_getaffinity(0))[: settings.threads]
        os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(settings.kv_cache_gib)
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(str(core) for core in cores)
        os.environ["VLLM_HOST_IP"] = "127.0.0.1"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import vllm

        dtype = "auto" if settings.mode == "default" else settings.mode
        checkpoint = str(settings.find_converted_model())
        self._engine = vllm.LLM(checkpoint, dtype=dtype, max_model_len=_CONTEXT_TOKENS, enable_prefix_caching=True)
        self.version: str = vllm.__version__
        self.precision = str(self._engine.llm_engine.model_config.dtype).removeprefix("torch.")

    def cold_start(self, jobs: list[Job]) -> None:
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache, so the comparison would not be fair.")

    def generate(self, jobs: list[Job]) -> int:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": list(job.prompt)} for job in jobs]
        params = [SamplingParams(**job.options) for job in jobs]
        tokens = 0
        for result in self._engine.generate(prompts, params, use_tqdm=False):
            tokens += sum(len(choice.token_ids) for choice in result.outputs)
        return tokens

    def release(self) -> None:
        """Its KV cache stays allocated."""
