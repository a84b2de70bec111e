"""Headless Chromium, for the dashboard's page."""

import asyncio
import re
import shutil
from contextlib import asynccontextmanager

import psutil
import pytest
from playwright.async_api import async_playwright, expect

from tests.support.needs import missing

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

# The page waits for seconds between its requests.
HURRY = "{ const wait = setTimeout; setTimeout = (then, ms = 0) => wait(then, ms / 10); }"

expect.set_options(timeout=60_000)


def address_of(run, process):
    pattern = r"Dashboard: (http://127\.0\.0\.1:\d+)\n"
    return run.wait(lambda: re.search(pattern, process.output()))[1]


@asynccontextmanager
async def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("chromium")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=FLAGS)


@asynccontextmanager
async def visit(browser, url, *, may_end=False, view="", hurries=True):
    """Fails on any script error, breach of the content policy, or request to another site."""

    def note(message):
        if message.type == "error" and not (may_end and "net::ERR_" in message.text):
            faults.append(message.text)

    async with await browser.new_context() as context:
        page, faults = await context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda each: each.url.startswith(url) or faults.append(each.url))
        if hurries:
            await page.add_init_script(HURRY)
        await page.goto(url + view)
        try:
            yield page
        finally:
            assert not faults


async def kill_the_server_under_an_open_page(run, train, step):
    """The page tells of the outage, and of its end. Returns what `train` printed."""
    url = address_of(run, train)
    async with chromium() as browser, visit(browser, url, may_end=True, hurries=False) as page:
        [server] = await asyncio.to_thread(run.wait, lambda: run.pids("server"))
        await asyncio.to_thread(run.wait_for_step, step)
        psutil.Process(server).kill()
        await expect(page.locator("#state")).to_have_text("no server")
        await expect(page.locator("#warnings")).to_contain_text("No inference server is up")
        await expect(page.locator("#restarts")).to_contain_text("server-0 × 1")
        output = await asyncio.to_thread(run.finish, train)
        await expect(page.locator("#state")).to_have_text("finished")
        await expect(page.locator("#warnings")).not_to_contain_text("server")
    return output


async def compare_page_with_tokens(run):
    """The page of a finished run shows its newest group, token by token, as the file has it."""
    newest = [each for each in run.rollouts() if each["step"] == run.step()]
    replies = [each for each in newest if each["task_id"] == newest[0]["task_id"]]
    replies.sort(key=lambda each: -each["reward"])
    sampled = [
        (token, pytest.approx(logprob, rel=1e-4), version)
        for each in replies
        for token, logprob, version in zip(
            each["token_ids"], each["logprobs"], each["versions"], strict=True
        )
        if version >= 0
    ]
    url = address_of(run, process := run.start("dashboard"))
    async with chromium() as browser, visit(browser, url) as page:
        await expect(page.locator("#state")).to_have_text("finished")
        await page.get_by_role("button", name="logprob").click()
        marks = page.locator("#group .tokens mark")
        await expect(marks).to_have_count(len(sampled))
        titles = await marks.evaluate_all("all => all.map(mark => mark.title)")
    assert [tuple(float(x.split()[1]) for x in each.split(", ")) for each in titles] == sampled
    process.terminate()
    run.finish(process)
