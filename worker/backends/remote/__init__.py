"""Backends that generate through another engine's HTTP server. Nothing here imports torch.

`client` carries the requests. `tokens` is the backend for servers that take and return token ids, and `messages` the
one for all others. `constraints` serves both. `launching` starts a server's own command.
"""
