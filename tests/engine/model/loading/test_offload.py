"""Quantising to fp8 while loading. torch's meta device stands in for the card."""

import weakref

import pytest
import torch

from engine import ModelError
from engine.config import EngineConfig
from engine.kernels.gpu import kernels as gpu
from engine.kernels.gpu import launcher
from engine.model.layers.fusion import fuse
from engine.model.loading import loader as loading
from engine.model.loading.checkpoint import Checkpoint
from engine.model.loading.offload import HostLinear, move_all_but_projections
from tests.models import save_tiny

SHAPE = {"hidden_size": 48, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 4}


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_device_never_holds_more_than_a_layer_of_unquantised_projections(kind, tmp_path, monkeypatch):
    checkpoint = Checkpoint(EngineConfig(save_tiny(tmp_path, kind, tie_word_embeddings=True, **SHAPE)))
    model = checkpoint.load(torch.bfloat16, torch.device("cpu"))
    move_all_but_projections(model, torch.device("meta"))
    assert all(weight.is_meta and "proj" not in name for name, weight in model.named_parameters())

    on_device, most, quantised = weakref.WeakValueDictionary(), [0], [0]
    upload = HostLinear.weight.fget

    def watched_upload(self):
        weight = upload(self)
        on_device[id(weight)] = weight
        most[0] = max(most[0], sum(each.numel() for each in on_device.values()))
        return weight

    def quantise(kernel, grid, weight, *others, **constants):
        assert weight.is_meta
        quantised[0] += weight.numel()

    monkeypatch.setattr(HostLinear, "weight", property(watched_upload))
    monkeypatch.setattr(launcher, "launch", quantise)
    fuse(model, gpu.TritonKernels(0, {}, quantize=True))
    assert quantised[0] == checkpoint.projection_weight_count()
    assert 0 < most[0] <= quantised[0] / 4
    assert not on_device


def test_a_model_that_fits_only_in_fp8_is_read_through_the_host(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, **SHAPE)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 1.5 * Checkpoint(EngineConfig(model)).weight_count())
    settings = {"device": "meta", "dtype": "bfloat16", "kernels": "triton"}
    with pytest.raises(ModelError, match="does not fit"):
        loading.load_runner(EngineConfig(model, **settings))

    def stop(self, dtype, device, attention):
        raise LookupError(f"read to {device}")

    monkeypatch.setattr(Checkpoint, "load", stop)
    with pytest.raises(LookupError, match="read to cpu"):
        loading.load_runner(EngineConfig(model, quantize="fp8", **settings))
