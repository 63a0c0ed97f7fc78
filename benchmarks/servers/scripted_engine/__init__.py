"""A server with the API of OpenAI and no model. A script says what it answers, how slowly, and how it fails.

Tests start a `ScriptedEngine` in their own process. Benchmarks run `python -m benchmarks.servers.scripted_engine`.
"""

from benchmarks.servers.scripted_engine.replies import ANSWER, Reply, Request
from benchmarks.servers.scripted_engine.server import ScriptedEngine

__all__ = ["ANSWER", "Reply", "Request", "ScriptedEngine"]
