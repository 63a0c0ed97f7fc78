"""The real llama-server, and a tiny random model for it that transformers can run too."""

import json
import os
import shutil
import socket
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from safetensors.numpy import load_file

from tests.models import BOS, EOS, SHAPE, TEMPLATE, save_tiny

needs_llama_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed")

_ALIGNMENT = 32
_NORMAL_TOKEN = 1
_CONTROL_TOKEN = 3
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def save_tiny_with_gguf(folder):
    """Save the tiny Llama of `save_tiny`, and beside it the same model as a GGUF file. Returns that file's path."""
    folder = Path(save_tiny(folder))
    tensors = dict(_gguf_tensor(name, weight) for name, weight in load_file(folder / "model.safetensors").items())
    metadata = _metadata(folder)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += _encode(key) + struct.pack("<I", _type_of(value)) + _encode(value)
    data = b""
    for name, weight in tensors.items():
        float32 = 0
        layout = f"<I{weight.ndim}QIQ"
        header += _encode(name) + struct.pack(layout, weight.ndim, *reversed(weight.shape), float32, len(data))
        data += _padded(weight.tobytes())
    path = folder / "model.gguf"
    path.write_bytes(_padded(header) + data)
    return path


@contextmanager
def llama_server(gguf, *arguments):
    """Run the server on loopback, and give the base URL of its OpenAI API. It computes in float32 throughout."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--offline"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", *arguments]
    log_path = Path(gguf).with_name(f"server-{port}.log")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        log_path.open("wb") as log,
        subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            while not _is_healthy(port):
                assert server.poll() is None, log_path.read_text(errors="replace")[-2000:]
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_healthy(port):
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def _metadata(folder):
    config = json.loads((folder / "config.json").read_text())
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    return {
        "general.architecture": "llama",
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [_CONTROL_TOKEN] * 2 + [_NORMAL_TOKEN] * (len(tokens) - 2),
        "tokenizer.ggml.merges": ["Ā Ā"],  # llama.cpp wants at least one. This joins two NUL bytes.
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": TEMPLATE,
    }


def _gguf_tensor(name, weight):
    if "q_proj" in name or "k_proj" in name:
        # transformers rotates a head's two halves against each other, and llama.cpp rotates neighbours.
        halves = weight.reshape(-1, 2, SHAPE["head_dim"] // 2, weight.shape[1])
        weight = halves.swapaxes(1, 2).reshape(weight.shape)
    for own_name, gguf_name in _GGUF_NAMES.items():
        name = name.replace(own_name, gguf_name)
    return name, weight


def _type_of(value):
    return {int: 4, float: 6, str: 8, list: 9}[type(value)]


def _encode(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        int32 = 5
        item_type = int32 if isinstance(value[0], int) else _type_of(value[0])
        return struct.pack("<IQ", item_type, len(value)) + b"".join(map(_encode, value))
    return struct.pack("<f" if isinstance(value, float) else "<I", value)


def _padded(data):
    return data + bytes(-len(data) % _ALIGNMENT)
