"""The page of a real `train`, kept open until the run ends."""

import asyncio
import re
import signal
from contextlib import asynccontextmanager

import psutil
import pytest
from playwright.async_api import expect

import rollstream
from tests.support.browser import address_of, chromium, visit
from tests.support.runs import read_jsonl
from tests.support.tiny import write_copy_task

REWARD = """
import pathlib

def reward(completion, answer):
    mood = pathlib.Path(__file__).with_name("mood").read_text()
    if mood == "raises":
        raise KeyError("gold")
    return float(mood == "fair" and completion.strip() == answer)
"""
NOTE_HEADERS = """() => {
    const text = (id) => document.getElementById(id).textContent;
    const note = () => text("state") && headers.push([text("state"), text("step")]);
    const changes = {subtree: true, childList: true};
    window.headers = [];
    note();
    new MutationObserver(note).observe(document.querySelector("header"), changes);
}"""
IMPATIENT = """() => {
    window.timeout = AbortSignal.timeout;
    AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms / 16);
}"""


@asynccontextmanager
async def watched(browser, run, *arguments, **settings):
    train = run.start("train", *arguments, **settings)
    async with visit(browser, address_of(run, train), may_end=True) as page:
        await page.evaluate(NOTE_HEADERS)
        yield train, page


async def headers_since(page):
    """Each state and step that the page has shown since the last call."""
    return list(dict.fromkeys(map(tuple, await page.evaluate("headers.splice(0)"))))


async def ended(run, train, page, code, kind):
    """Once the command has gone, and with it the dashboard."""
    await asyncio.to_thread(run.finish, train, code)
    await expect(page.locator("#gone")).to_be_visible()
    await expect(page.locator("#state")).to_have_text(kind)
    await expect(page.locator("#processes")).to_have_text("No process is running.")
    return await page.locator("#ending").inner_text()


async def test_the_page_shows_how_a_run_fails_finishes_branches_and_stops(
    tiny_run, run_of, tmp_path
):
    (tmp_path / "mine.py").write_text(REWARD)
    run = tiny_run(
        data={"train": [], "eval": [str(write_copy_task(tmp_path / "held-out.jsonl", 8))]},
        reward={"fn": f"{tmp_path}/mine.py:reward"},
        rollout={"max_failure_streak": 3},
        learner={"groups_per_step": 2},
    )

    def enqueue(count, seed, close=False):
        rows = read_jsonl(write_copy_task(tmp_path / f"{seed}.jsonl", count, seed))
        rollstream.enqueue(rollstream.load_config(run.config, run.overrides), rows, close=close)

    async with chromium() as browser:
        (tmp_path / "mood").write_text("always 0")
        async with watched(browser, run) as (train, page):
            enqueue(5, 1)
            await expect(page.locator("#groups .pill")).to_have_text(["filtered"] * 5)
            assert not run.rollouts()
            await page.evaluate(IMPATIENT)
            train.send_signal(signal.SIGSTOP)
            await expect(page.locator("#state")).to_have_text("out of date")
            await page.evaluate("() => { AbortSignal.timeout = timeout; }")
            train.send_signal(signal.SIGCONT)
            await expect(page.locator("#state")).to_have_text("waiting")
            # As in a background tab, which asks for nothing by itself.
            await page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
            (tmp_path / "mood").write_text("raises")
            enqueue(3, 2)
            said = await ended(run, train, page, 1, "failed")
            assert "KeyError: 'gold'" in said and "mine.py, line 7" in said and "`" not in said
            await expect(page.locator("#groups .reason")).to_contain_text(["KeyError"] * 3)

        (tmp_path / "mood").write_text("fair")
        async with watched(browser, run, set=["run.steps=1000"]) as (train, page):
            enqueue(12, 3)
            run.wait_for_step(1)
            for state, step in await headers_since(page):
                assert state in ("starting", "running", "waiting") and step.endswith("of 1,000")
            psutil.Process(*run.pids("server")).kill()
            await expect(page.locator("#state")).to_have_text("no server")
            enqueue(4, 4, close=True)
            said = await ended(run, train, page, 0, "finished")
            assert f"The data ended at step {run.step()} of 1,000." in said
            shown = await page.locator("#tiles b").all_inner_texts()
            last = run.metrics()[-1]["reward_mean"], run.evaluations()[-1]["reward_mean"]
            assert list(map(float, shown[:2])) == pytest.approx(last, abs=1e-5)
            await expect(page.locator("#across h3").last).to_contain_text(f"version {run.step()}")
            await expect(page.locator("#groups button")).to_have_count(24)

        data = write_copy_task(tmp_path / "more.jsonl", 4000, 5)
        settings = f'data.train=["{data}"]', "run.name=branch", "rollout.max_failure_streak=4000"
        branch, origin = run_of(run.config, *settings), run.step()
        async with watched(browser, branch, "--from", run.folder) as (train, page):
            await expect(page.locator("#model")).to_contain_text(f"branch from step {origin}")
            baseline = page.locator("#evaluations tr").last.locator("td")
            await expect(baseline.first).to_have_text(f"version {origin}")
            await asyncio.to_thread(branch.wait_for_step, origin + 1)
            (tmp_path / "mood").write_text("raises")
            cause = re.compile(r"tasks failed.*KeyError: 'gold'", re.DOTALL)
            await expect(page.locator("#warnings")).to_contain_text(cause)
            await expect(page.locator("#state")).not_to_have_attribute("data-kind", "running")
            await expect(page.locator("#overview")).not_to_contain_text("Add ")
            for state, step in await headers_since(page):
                assert state in ("starting", "running", "waiting") and step != "Step 0"
            train.send_signal(signal.SIGINT)
            said = await ended(branch, train, page, 1, "stopped")
            assert f"checkpoint at step {branch.step()}." in said
            states = {state for state, _ in await headers_since(page)}
            assert states <= {"running", "waiting", "stopping", "stopped"}

    recorded = [(each["task_id"], each["outcome"]) for each in run.rollouts()]
    assert list(dict.fromkeys(recorded)) == [(e["task_id"], e["outcome"]) for e in run.history()]
    assert len(recorded) == 21 * 8 + 3 and not list(run.folder.glob("rollouts/*.pending"))
