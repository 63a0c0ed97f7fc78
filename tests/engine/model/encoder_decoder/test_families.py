"""Each family of encoder-decoders against transformers, with tiny random weights."""

import pytest
import torch

from engine import Engine
from engine.config import EngineConfig
from engine.core.messages import LogitsOptions
from engine.core.scheduler import Scheduler
from engine.errors import ModelError
from engine.kernels.gpu.tiles import Card, read_tiles
from engine.model.encoder_decoder.bart_internals import read_bart
from engine.model.encoder_decoder.builder import PartBuilder
from engine.model.encoder_decoder.runner import EncoderDecoderRunner
from engine.model.encoder_decoder.t5_internals import read_t5
from engine.model.layers.kv_cache import KvCache
from engine.model.loading.checkpoint import Checkpoint
from engine.model.paged.runner import Limits
from engine.model.sampling.logits_processors.forced_ends import ForcedEnds
from engine.model.sampling.logits_processors.ngrams import NoRepeatNgrams
from tests.engine.arrival import arriving_together
from tests.engine.core.simulation import job
from tests.engine.model.encoder_decoder.seq2seq import Seq2SeqOracle, random_inputs, save_seq2seq

INPUTS = random_inputs(1, 16, 17, 70, 33)
GREEDY = {"temperature": 0, "max_tokens": 36, "ignore_eos": True, "logprobs": True}


def check_batch(engine, model):
    oracle = Seq2SeqOracle(model)
    with arriving_together(engine):
        handles = [engine.submit(input_ids, **GREEDY) for input_ids in INPUTS]
    choices = [handle.result().choices[0] for handle in handles]
    for input_ids, choice in zip(INPUTS, choices, strict=True):
        oracle.check_greedy(input_ids, choice.token_ids)
        oracle.check_logprobs(input_ids, choice)
    assert len({choice.logprobs[0].logprob for choice in choices}) == len(INPUTS)


@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        ("t5", {}, {}),
        ("t5", {"feed_forward_proj": "gated-relu"}, {"kernels": "reference"}),
        ("mt5", {}, {"graphs": True}),
        ("bart", {}, {}),
        ("mbart", {"scale_embedding": True}, {}),
        ("marian", {"scale_embedding": True, "activation_function": "swish", "decoder_vocab_size": None}, {}),
        ("pegasus", {"scale_embedding": True, "activation_function": "relu"}, {}),
    ],
)
def test_a_batch_of_mixed_lengths_equals_transformers(model_type, changes, settings, tmp_path):
    model = save_seq2seq(tmp_path, model_type, **changes)
    with Engine(model, in_process=True, device="cpu", step_tokens=32, strict=True, **settings) as engine:
        assert (engine.info.kind, engine.info.warnings) == ("encoder_decoder", ())
        check_batch(engine, model)


def test_preempted_jobs_give_the_same_tokens_and_the_cache_limits_the_context(tmp_path):
    model = save_seq2seq(tmp_path, "t5")
    block_bytes = 3 * 16 * 3 * 2 * 8 * 4  # Layers, tokens, heads, keys and values, head size, and float32.
    with Engine(model, in_process=True, device="cpu", kernels="reference", kv_cache_bytes=10 * block_bytes) as engine:
        assert engine.info.context_tokens == 80
        check_batch(engine, model)
        assert engine.load.preemptions


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "cause"),
    [
        ("t5", {}, {"dtype": "float16"}, "too large for float16"),
        ("t5", {}, {"kv_cache_dtype": "fp8"}, "it is an encoder-decoder"),
        ("t5", {}, {"kv_cache_bytes": 20_000}, "The KV cache needs at least"),
        ("bart", {"encoder_attention_heads": 2}, {}, "different numbers of attention heads"),
        ("bart", {"generation": {"forced_eos_token_id": 999}}, {}, "forced_eos_token_id must be one token id"),
        ("bart", {}, {"max_model_len": 97}, "the model's context is 96 tokens"),
    ],
)
def test_what_cannot_run_is_refused_by_name(model_type, changes, settings, cause, tmp_path):
    model = save_seq2seq(tmp_path, model_type, **changes)
    with pytest.raises(ModelError, match=cause):
        Engine(model, in_process=True, device="cpu", **settings)


@pytest.mark.triton
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_no_step_on_the_triton_kernels_makes_the_host_wait_for_the_device(model_type, tmp_path, monkeypatch):
    """Torch's meta device has no data, so on it whatever reads a value back raises."""
    from engine.kernels.gpu import kernels as gpu
    from engine.kernels.gpu import launcher

    monkeypatch.setattr(launcher, "launch", lambda *arguments, **constants: None)
    device = torch.device("meta")
    kernels = gpu.TritonKernels(6, read_tiles(Card("", 90, 132)))
    original = Checkpoint(EngineConfig(save_seq2seq(tmp_path, model_type), random_weights=True)).outline()
    model = {"t5": read_t5, "bart": read_bart}[model_type](original, PartBuilder(kernels, torch.float32))
    processors = [NoRepeatNgrams(4, device), ForcedEnds()]
    runner = EncoderDecoderRunner(model, KvCache(kernels, 16), Limits(4, 8, 64), device, True, processors)
    scheduler = Scheduler(16, 4, 8)
    rules = LogitsOptions(no_repeat_ngram_size=2, forced_first_token=3, forced_last_token=1)
    for job_id in (1, 2):
        scheduler.submit(job(job_id, [2], max_tokens=3, n=2, logits_options=rules, encoder_input=(job_id,) * 20))
    launched = [runner.sample(step, runner.forward(step)) for step in iter(scheduler.plan, None)]
    assert len(launched) == 4
    with pytest.raises(NotImplementedError, match="meta"):
        launched[-1]()
