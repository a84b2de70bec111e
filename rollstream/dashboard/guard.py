"""Who gets into the dashboard: whoever has its token, and on loopback the user who started it."""

import hmac
import ipaddress
import os
import re
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from rollstream.rollout.guard.rollstream_guard import is_from_web_page
from rollstream.rollout.local_users import is_from_our_user, tells_users

TOKEN_VARIABLE = "ROLLSTREAM_DASHBOARD_TOKEN"


class Guard:
    def __init__(self, host: str) -> None:
        self._host = host or "127.0.0.1"
        self._token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)
        self._knows_users = False

    def listen_on(self, address: str) -> str:
        """Returns what the URL needs at its end. A token that the user chose is not shown."""
        self._knows_users = ipaddress.ip_address(address).is_loopback and tells_users()
        if self._knows_users:
            return ""
        return "/?token=" + ("..." if os.environ.get(TOKEN_VARIABLE) else self._token)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # A browser keeps one set of cookies for all of a machine's ports.
        cookie = "rollstream-" + re.sub(r"\W", "-", request.host, flags=re.ASCII)
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        is_in_url = self._is_token(request.query.get("token", ""))
        has_token = is_in_url or any(map(self._is_token, (bearer, request.cookies.get(cookie, ""))))
        if not (has_token or self._is_our_user(request)):
            raise web.HTTPForbidden(
                text="Open the address that the dashboard printed, with its token. To choose the "
                f"token, start it with ${TOKEN_VARIABLE}."
            )
        response = await handler(request)
        if is_in_url:
            response.set_cookie(cookie, self._token, httponly=True, samesite="Strict")
        return response

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(
            *(each.encode(errors="replace") for each in (given, self._token))
        )

    def _is_our_user(self, request: web.Request) -> bool:
        # Another site could point its own name at this address, and have the browser read the run.
        try:
            host = request.url.host_subcomponent or ""
        except ValueError:
            return False
        is_other_name = is_from_web_page({"host": host}, self._host)
        return self._knows_users and not is_other_name and is_from_our_user(request)
