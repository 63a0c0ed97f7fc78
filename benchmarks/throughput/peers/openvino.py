"""OpenVINO GenAI's continuous batching, as a peer."""

from collections import Counter
from typing import Any

from benchmarks.throughput.peers.base import PeerSettings
from benchmarks.workloads import Job

_STEP_TOKENS = 512
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


class OpenVino:
    """In the modes "default" and "int8", OpenVINO chooses the precision of its arithmetic and of its KV cache."""

    def __init__(self, settings: PeerSettings) -> None:
        import openvino_genai

        self._folder = settings.find_converted_model()
        self._properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": settings.threads}
        if settings.mode == "float32":
            self._properties |= _FLOAT32
        self._scheduler_config = openvino_genai.SchedulerConfig()
        self._scheduler_config.enable_prefix_caching = True
        self._scheduler_config.cache_size = settings.kv_cache_gib
        self._scheduler_config.max_num_batched_tokens = _STEP_TOKENS
        self._pipeline: Any = None
        self.version: str = openvino_genai.__version__
        self.precision = self._read_precision()

    def cold_start(self, jobs: list[Job]) -> None:
        from openvino_genai import ContinuousBatchingPipeline

        self._pipeline = ContinuousBatchingPipeline(self._folder, self._scheduler_config, "CPU", self._properties)

    def generate(self, jobs: list[Job]) -> int:
        import numpy as np
        from openvino import Tensor

        prompts = [Tensor(np.array([job.prompt])) for job in jobs]
        configs = [_generation_config(job) for job in jobs]
        tokens = 0
        for result in self._pipeline.generate(prompts, configs):
            tokens += sum(len(token_ids) for token_ids in result.m_generation_ids)
        return tokens

    def release(self) -> None:
        self._pipeline = None

    def _read_precision(self) -> str:
        """A pipeline does not show its compiled model, so compile another with the same properties."""
        from openvino import Core

        core = Core()
        model = core.read_model(self._folder / "openvino_model.xml")
        bytes_by_type: Counter[str] = Counter()
        for operation in model.get_ops():
            if operation.get_type_name() == "Constant":
                bytes_by_type[operation.get_element_type().get_type_name()] += operation.get_byte_size()
        [(weights, _)] = bytes_by_type.most_common(1)
        compiled = core.compile_model(model, "CPU", self._properties)
        arithmetic = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        kv_cache = compiled.get_property("KV_CACHE_PRECISION").get_type_name()
        return f"{weights} weights, {arithmetic} arithmetic, {kv_cache} KV cache"


def _generation_config(job: Job) -> Any:
    from openvino_genai import GenerationConfig

    config = GenerationConfig(max_new_tokens=job.max_tokens, ignore_eos=True)
    if job.temperature:
        config.do_sample = True
        config.temperature = job.temperature
        config.top_p = job.top_p
        config.num_return_sequences = job.n
    return config
