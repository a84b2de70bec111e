"""The page's states, curves and comparison of runs."""

from contextlib import AsyncExitStack

import msgspec
import pytest
from playwright.async_api import expect

from rollstream.dashboard import serving
from rollstream.schemas.rescoring import ChangedReply, RescoredPoint, RescoredStep, Rescoring
from rollstream.state.folder import only_one, save_started_config, save_trained_config
from tests.rollstream.dashboard.dashboard_runs import HOSTILE, Folder, group, opened, polled
from tests.support.browser import visit

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.long]


def named(tmp_path, name, *overrides):
    return Folder(tmp_path / name, f"run.name={name}", "model.path=some/model", *overrides)


def card(page, title):
    return page.locator(f".card:has(> h2:text-is('{title}'))")


def row(page, title):
    return page.locator(f"#settings tr:has(td:first-child:has-text('{title}')) td + td")


async def zoom(page, first, last):
    await page.fill("#steps [name=from]", str(first))
    await page.fill("#steps [name=to]", str(last))
    await page.keyboard.press("Enter")


async def hover(page, share, pixels=0):
    """Moves the mouse to this share of the reward chart's width, and some pixels further."""
    await page.locator("#reward .u-over").scroll_into_view_if_needed()
    box = await page.locator("#reward .u-over").bounding_box()
    await page.mouse.move(box["x"] + share * box["width"] + pixels, box["y"] + 50)


async def test_runs_differ_in_a_setting_that_one_had_before_a_resume(browser, tmp_path):
    resumed, steady, old = (named(tmp_path, name, "learner.lr=0.5") for name in ("a", "b", "old"))
    for folder, step, lr in (resumed, 1, 0.25), (resumed, 35, 0.5), (steady, 1, 0.5):
        folder.append("metrics.jsonl")
        save_started_config(folder.config.with_learner(lr=lr).with_model(images=False))
        save_trained_config(folder.config.run_folder, step)
    # An earlier release lacks some settings, and a run that never started has decided none.
    old.save_config(old.config.with_model(images=False))
    file = old.config.run_folder.config
    file.write_text(file.read_text().replace("relay = true\n", "", 1))
    new = named(tmp_path, "new", "learner.lr=0.5")
    async with opened(browser, resumed, steady, old, new) as page:
        expected = ["0.25until step 340.5from step 35", "0.5", "0.5", "0.5"]
        await expect(row(page, "learner.lr")).to_have_text(expected)
        await expect(page.locator("#settings td:first-child code")).to_have_text(["learner.lr"])
        await expect(page.locator("#alike")).to_be_hidden()
        await expect(row(page, "State")).to_have_text(["stopped"] * 3 + ["not started"])

        await page.get_by_role("button", name="old", exact=True).press("Enter")
        await expect(page.locator("#name")).to_have_text("old")
        await expect(page.locator("#choices :focus")).to_have_attribute("aria-pressed", "true")


async def test_a_branch_is_marked_and_every_chart_shows_all_runs(browser, tmp_path):
    trunk, branch = named(tmp_path, "trunk"), named(tmp_path, "fix")
    trunk.steps(range(1, 61), reward_mean=0.5)
    branch.checkpoint(40, origin_run=trunk.checkpoint(40).run_id, origin_step=40)
    async with opened(browser, trunk, branch, view="#run=1") as page:
        await expect(page.locator("#step")).to_have_text("Step 40")
        await expect(page.locator("#model")).to_contain_text("branch of trunk from step 40")
        await expect(row(page, "Began")).to_have_text(["", "branch of trunk from step 40"])
        await expect(page.locator("#reward .marker")).to_have_text("fix: branch from step 40")
        left = await page.locator("#reward .marker").evaluate("each => each.style.left")
        assert float(left.removesuffix("%")) == pytest.approx(100 * 39 / 59, abs=0.01)

        branch.steps(range(41, 51), reward_mean=0.75, staleness_counts=[1, 0, 1], failed_groups=3)
        groups = ["trunk, trained1", "fix, trained1", "fix, failed3"]
        await expect(card(page, "Groups a step").locator(".u-series")).to_contain_text(groups)
        shares = await page.locator(".bars i").evaluate_all("all => all.map(each => each.title)")
        assert shares == [
            "trunk: 25%",
            "fix: 50%",
            "trunk: 75%",
            "fix: 0%",
            "trunk: 0%",
            "fix: 50%",
        ]


async def test_long_runs_are_thinned_alike_and_each_keeps_its_spikes(browser, tmp_path):
    long, short = named(tmp_path, "long"), named(tmp_path, "short")
    long.steps(range(1, 3001), reward_mean=1)
    short.steps(range(4, 301), reward_mean=lambda step: 90 if step == 100 else 2)
    for step in (0, 1500, 3000):
        long.evaluation(step, [step, step], group("e"), reward_mean=step / 3000)
    async with opened(browser, long, short) as page:
        values = page.locator("#reward .u-series:not(.edge) .u-value")
        await hover(page, 97 / 3000)
        means = ["1 (mean of steps 97–104)", "–", "13 (mean of steps 97–104)"]
        await expect(values).to_have_text(["97", *means])
        # The axis reaches the spike, whose band is all that is drawn in the top fifth.
        has_ink = """canvas => canvas.getContext("2d")
            .getImageData(0, 0, canvas.width / 5, canvas.height / 5)
            .data.some((red, i, all) => i % 4 == 0 && red > all[i + 2] + 100)"""
        assert await page.locator("#reward canvas").evaluate(has_ink)
        for pixels in (-7, -2, 3, 7):
            await hover(page, 0.25)
            await expect(values.nth(2)).to_have_text("–")
            await hover(page, 0.5, pixels)
            await expect(values.nth(2)).to_have_text("0.5 (version 1,500)")


async def test_a_chart_keeps_the_picked_step_and_the_hidden_line(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.steps(range(1, 22), reward_mean=lambda step: step)
    folder.evaluation(0, [0, 0], group("e"), reward_mean=0.5)
    async with opened(browser, folder) as page:
        legend = page.locator("#reward .u-series:not(.edge)")
        values = legend.locator(".u-value")
        await expect(values.nth(1)).to_have_text("21")
        for key in "End", "Shift+ArrowLeft":
            await page.locator("#reward .plot").press(key)
        # The second time, there are too many steps to draw each.
        for steps, expected in (
            (range(22, 31), "11"),
            (range(31, 501), "11.5 (mean of steps 11–12)"),
        ):
            folder.steps(steps, reward_mean=lambda step: step)
            await expect(page.locator("#tiles b").first).to_have_text(str(steps[-1]))
            await expect(values).to_have_text(["11", expected, "–"])

        await legend.nth(1).locator("th").click()
        await zoom(page, 5, 9)
        await expect(page.locator("#zoom")).to_have_text("Steps 5–9 · show all")
        await expect(legend).to_have_class(["u-series", "u-series u-off"])

        await zoom(page, 900, 10**30)
        await expect(page.locator("#time")).to_have_text("The run has no step in this range.")
        await expect(page.locator("#reward .empty")).to_have_text("Nothing in these steps")


@pytest.mark.parametrize("chosen", ["done", "live"])
async def test_when_the_dashboard_ends_only_a_finished_run_stays_true(browser, tmp_path, chosen):
    done, live = named(tmp_path, "done"), named(tmp_path, "live")
    for folder in done, live:
        folder.steps(range(1, 21), reward_mean=0.5)
    done.config.run_folder.finished.touch()
    async with only_one(live.config.run_folder, "supervisor"), AsyncExitStack() as dashboard:
        url = await dashboard.enter_async_context(serving([done.config, live.config]))
        async with visit(browser, url, may_end=True, view=f"#run={int(chosen == 'live')}") as page:
            await expect(row(page, "State")).to_have_text(["finished", "starting"])
            await dashboard.aclose()
            await expect(row(page, "State")).to_have_text(["finished", "out of date"])

            await expect(page.locator("#steps button")).to_be_disabled()
            await page.locator("#reward .plot").press("+")
            assert "from" not in await page.evaluate("location.hash")
            await expect(page.locator("#zoom")).to_be_hidden()
            state = {"done": "finished", "live": "out of date"}[chosen]
            await expect(page.locator("#state")).to_have_text(state)

            port = int(url.rpartition(":")[2])
            async with serving([done.config, live.config], port=port):
                await expect(row(page, "State")).to_have_text(["finished", "starting"])
                await zoom(page, 5, 9)
                await expect(page.locator("#time")).to_contain_text("Steps 5–9")


async def test_a_resume_never_shows_the_end_or_the_limit_of_the_start_before(browser, tmp_path):
    before, folder = Folder(tmp_path, "run.steps=20"), Folder(tmp_path, "run.steps=50")
    before.save_config()
    before.steps(range(1, 21))
    run = folder.config.run_folder
    run.finished.touch()
    async with serving(folder.config) as url, visit(browser, url) as page:
        header = page.locator("#step, #state")
        await expect(header).to_have_text(["Step 20 of 50", "starting"])
        async with only_one(run, "supervisor"):
            run.finished.unlink()
            save_started_config(folder.config)
            await polled(page)
            assert await header.all_inner_texts() == ["Step 20 of 50", "starting"]
        await expect(header).to_have_text(["Step 20 of 50", "stopped"])


async def test_a_rescoring_is_laid_over_the_curves(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.steps(range(1, 20), reward_mean=0.75)
    folder.step(20, ("trained", group("first")), ("trained", group("hack")), reward_mean=0.75)
    folder.evaluation(15, [18, 20], group("e"), reward_mean=0.875)
    rescoring = Rescoring(
        reward=HOSTILE,
        steps=[RescoredStep(s, 0.75, 0.75 if s < 12 else 0.25, 2, 0, s / 40) for s in range(1, 21)],
        held_out=[RescoredPoint(15, 0.8, 0.125, replies=1, unscored=1)],
        parts_at=12,
        command="rollstream train mended.toml --from runs/a/checkpoints/step-000010",
        most_changed=[ChangedReply(20, "hack", 0, "sums", False, 1, 0, HOSTILE, HOSTILE)],
        errors={HOSTILE: 1},
        origin="runs/trunk",
    )

    def save(data):
        folder.config.run_folder.rescorings.mkdir(exist_ok=True)
        folder.config.run_folder.new_rescoring().write_bytes(data)

    async with opened(browser, folder) as page:
        await expect(page.locator("#tiles b").first).to_have_text("0.75")
        await expect(page.locator("#rescoring")).to_be_hidden()
        save(b'{"reward":')
        await expect(page.locator("#parting")).to_contain_text("cannot be read")
        save(msgspec.json.encode(rescoring))
        await expect(page.locator("#reward .marker")).to_have_text("rewards part at step 12")
        for key in "End", "ArrowLeft":
            await page.locator("#reward .plot").press(key)
        await expect(page.locator("#reward .u-series")).to_have_text(
            [
                *("step19", "training0.75", "held out0.875 (versions 18–20)"),
                *("training, rescored0.25", "held out, rescored0.125 (versions 18–20)"),
                "held out, the same replies before0.8 (versions 18–20)",
            ]
        )
        await expect(page.locator("#flipped .u-value").last).to_have_text("0.5")
        for text in f"{HOSTILE} parts from", rescoring.command, f"Left out, 1 reply: {HOSTILE}":
            await expect(page.locator("#parting")).to_contain_text(text)
        await expect(page.locator("#parting")).to_contain_text("Rescore runs/trunk too.")
        await expect(page.locator("#changed td")).to_have_text(["step 20", "1 → 0", *[HOSTILE] * 2])
        await page.click("#changed button")
        await expect(page.locator("#group")).to_contain_text("task hack")
        await expect(page.locator("#group .context")).to_be_in_viewport()
