"""Sampling's randomness: a function of (seed, choice, position, token) alone.

Each token draws an exponential variate, and the highest probability / variate wins, which samples
the distribution exactly. A small change in the logits seldom changes the winner, so a seed's text
survives another batch far better than with one uniform draw against the cumulative sum.
"""

import struct
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

# MurmurHash3's 32-bit finaliser.
MIX_FIRST, MIX_SECOND, MASK = 0x85EBCA6B, 0xC2B2AE35, 0xFFFFFFFF
BELOW_ONE = 1 - 2**-24


def choice_key(seed: int, choice: int) -> tuple[int, int]:
    """Hashed, because with `seed + choice` neighbouring seeds would share samples."""
    first, second = struct.unpack("<II", blake2b(f"{seed},{choice}".encode(), digest_size=8).digest())
    return first, second


def step_keys(choice_keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[R, 2] keys and [R] positions give [R, 2] keys."""
    keys: np.ndarray = _mix(choice_keys ^ _mix(positions[:, None]))
    return keys


def exponentials(keys: Tensor, vocab_size: int) -> Tensor:
    """[R, vocab_size] variates, all finite and above zero."""
    tokens = torch.arange(vocab_size, device=keys.device)
    bits = _mix((_mix(tokens ^ keys[:, :1]) + keys[:, 1:]) & MASK)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=BELOW_ONE)
    return -torch.log1p(-uniform)


def _mix(x: Any) -> Any:
    """Of int64s, in torch or numpy."""
    x = ((x ^ (x >> 16)) * MIX_FIRST) & MASK
    x = ((x ^ (x >> 13)) * MIX_SECOND) & MASK
    return x ^ (x >> 16)
