"""The dashboard is for the user who started it, and for whoever has its token."""

import asyncio
from urllib.parse import urlsplit

import aiohttp
import pytest

from rollstream.dashboard import serving
from rollstream.dashboard.guard import TOKEN_VARIABLE
from rollstream.rollout import local_users
from tests.rollstream.dashboard.dashboard_runs import Folder
from tests.support.strangers import needs_root, status_for_other_user, status_of

PATHS = ("/", "/api/groups", "/metrics", "/static/main.js")


@pytest.fixture
def config(tmp_path):
    folder = Folder(tmp_path)
    folder.step(1)
    return folder.config


async def test_another_user_of_the_machine_needs_the_token(config, monkeypatch):
    needs_root()
    monkeypatch.setenv(TOKEN_VARIABLE, "chosen")
    async with serving(config) as url:
        for path in PATHS:
            assert await asyncio.to_thread(status_of, url + path) == 200
            for token, status in (("", 403), ("wrong", 403), ("chosen", 200)):
                asked = url + path, "GET", {"Authorization": f"Bearer {token}"}
                assert await asyncio.to_thread(status_for_other_user, *asked) == status


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.1"])
async def test_where_users_cannot_be_told_apart_the_printed_address_lets_a_browser_in(
    config, monkeypatch, host
):
    if host == "127.0.0.1":
        monkeypatch.setattr(local_users, "_owner_of_socket", lambda *_: None)
    async with serving(config, host) as url:
        printed, jar = urlsplit(url), aiohttp.CookieJar(unsafe=True)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{printed.port}", cookie_jar=jar
        ) as http:
            for path in (*PATHS, "/api/farewell", "/?token=", "/?token=é"):
                assert (await http.get(path)).status == 403
            assert (await http.get(f"/?{printed.query}")).status == 200
            for path in PATHS:
                assert (await http.get(path)).status == 200
