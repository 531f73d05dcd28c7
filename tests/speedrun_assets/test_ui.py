"""A new user's first minutes, in a browser on a laptop's screen."""

import time

import pytest

from tests.support.cli import invoke
from tests.support.launches import eventually
from tests.support.ui import browser_page, dagster_dev, graphql

pytestmark = pytest.mark.soak


def runs(url):
    """Each run's status and assets, and the schedule or sensor that launched it."""
    time.sleep(1)  # it is polled, and the server shares its cores with the runs
    fields = "status tags { key value } assetSelection { path }"
    query = "{ runsOrError { ... on Runs { results { " + fields + " } } } }"
    found = []
    for run in graphql(url, query)["runsOrError"]["results"]:
        tags = {tag["key"]: tag["value"] for tag in run["tags"]}
        cause = tags.get("dagster/schedule_name") or tags.get("dagster/sensor_name")
        assert run["status"] != "FAILURE"
        found.append((run["status"], [key["path"][0] for key in run["assetSelection"]], cause))
    return found


def press(page, button):
    page.get_by_role("button", name=button).first.click()


def test_the_first_run_and_a_previewed_tick(home):
    assert invoke("run", "sentence_pairs", home=home).code == 0
    with browser_page() as page, dagster_dev(home) as url:
        assert runs(url) == [("SUCCESS", ["sentence_pairs"], None)]  # from the command line

        page.goto(f"{url}/assets/tyler_step_3")
        page.get_by_role("link", name="tyler_step_2").wait_for()
        press(page, "Materialize")
        press(page, "Confirm")  # that the shards are missing
        eventually(lambda: ("SUCCESS", ["tyler_step_3"], None) in runs(url))

        page.reload()
        curve = page.get_by_alt_text("loss", exact=True)
        assert curve.evaluate("img => img.decode().then(() => img.naturalWidth)") > 200
        box, beside = curve.bounding_box(), page.get_by_text("Definition", exact=True)
        assert box["x"] + box["width"] < beside.bounding_box()["x"] - 60
        assert 9 < float(page.get_by_text("Loss 10.").inner_text().split()[-1]) < 11

        page.get_by_role("tab", name="Checks").click()
        page.get_by_text("Skipped").first.wait_for()
        statuses = [page.get_by_text(s, exact=True).count() for s in ("Succeeded", "Skipped")]
        assert statuses == [2, 2]

        page.goto(f"{url}/locations/speedrun_assets/schedules/nightly")
        press(page, "Preview tick result")
        press(page, "Continue")
        page.get_by_role("dialog").get_by_role("row").get_by_role("button").click()
        page.get_by_text("assets: tyler_step_3").wait_for()
        press(page, "OK")
        press(page, "Launch all")
        eventually(lambda: ("SUCCESS", ["tyler_step_3"], "nightly") in runs(url))
        page.close()
        eventually(lambda: ("SUCCESS", ["leaderboard"], "refresh_leaderboard") in runs(url))
