"""The randomness in sampling, which is a function of the seed, the choice, the position and the token alone.

Sampling is an exponential race, which is the Gumbel-max trick in another form. Each token draws an exponential variate,
and the token with the highest probability / variate wins. That samples the distribution exactly. A small change in the
logits seldom changes the winner, so a seed's text survives a change of batch far better than it would with one uniform
draw against the cumulative sum.

The CPU and Triton kernels compute the same hash as `exponentials`, and so draw the same tokens.
"""

import struct
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The multipliers in MurmurHash3's 32-bit finaliser.
MURMUR_FIRST = 0x85EBCA6B
MURMUR_SECOND = 0xC2B2AE35
UINT32_MASK = 0xFFFFFFFF
BELOW_ONE = 1 - 2**-24
"""The largest float32 that is less than 1."""
BITS_OF_ONE = 0x3F800000
"""The float32 1.0, read as an integer."""


def choice_key(seed: int, choice: int) -> tuple[int, int]:
    """Return the random key of one of a job's choices, as two 32-bit words.

    It is a hash, because with `seed + choice` neighbouring seeds would share samples.
    """
    digest = blake2b(f"{seed},{choice}".encode(), digest_size=8).digest()
    first, second = struct.unpack("<II", digest)
    return first, second


def step_keys(choice_keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the [rows, 2] random keys of one step, from [rows, 2] keys of choices and their [rows] positions."""
    keys: np.ndarray = _murmur_mix(choice_keys ^ _murmur_mix(positions[:, None]))
    return keys


def exponentials(keys: Tensor, vocab_size: int) -> Tensor:
    """Return [rows, vocab_size] exponential variates for [rows, 2] step keys. All are finite and above zero."""
    first_keys = keys[:, :1]
    second_keys = keys[:, 1:]
    tokens = torch.arange(vocab_size, device=keys.device)
    bits = _murmur_mix(tokens ^ first_keys)
    bits = _murmur_mix((bits + second_keys) & UINT32_MASK)
    uniform = (bits.float() + 0.5) * 2.0**-32
    uniform.clamp_(max=BELOW_ONE)
    return -torch.log1p(-uniform)


def _murmur_mix(x: Any) -> Any:
    """Apply MurmurHash3's finaliser to 32-bit words that are held as int64s, in torch or in numpy."""
    x = ((x ^ (x >> 16)) * MURMUR_FIRST) & UINT32_MASK
    x = ((x ^ (x >> 13)) * MURMUR_SECOND) & UINT32_MASK
    return x ^ (x >> 16)
