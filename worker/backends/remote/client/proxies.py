"""Finds the proxy for a server in HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.

aiohttp can read these itself, but it does so in a thread for each request, and it then also sends what is in ~/.netrc.
"""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from fleet.url_passwords import escape_password
from worker.backends.remote.client.errors import ServerRefusedError

_THIS_MACHINE = ("127.0.0.0/8", "::1", "0.0.0.0")


def find_proxy(url: str) -> str | None:
    """The URL of the proxy through which `url` is reached. A server on this machine is always reached directly."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or host == "localhost" or proxy_bypass(parts.netloc):
        return None
    networks = [*_THIS_MACHINE, *proxies.get("no", "").split(",")]
    if any(_is_in_network(host, network.strip()) for network in networks):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise ServerRefusedError(
            f"The environment names a proxy for {host} that is not an HTTP proxy, which the worker cannot use."
            f" Set {parts.scheme.upper()}_PROXY to an HTTP proxy, or add {host} to NO_PROXY."
        )
    return escape_password(proxy)


def _is_in_network(host: str, network: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(network, strict=False)
    return False
