"""What a person, or a script in their browser, sees of a full gate."""

import re

from playwright.sync_api import expect

from tests.browser.site import running_site
from tests.support.servers import ROOT, serve, until


def test_a_person_moves_up_the_queue_and_gets_an_answer(page, site):
    site.arrive(2)
    page.goto(site.url)
    headline = expect(page.get_by_role("status"))
    page.get_by_role("button", name="Ask").click()
    headline.to_have_text("You are number 2 in the queue")
    page.get_by_role("button", name="Leave the queue").click()
    headline.to_have_text("You left the queue")
    until(lambda: site.figures()["shed"]["abandoned"] == 1)

    page.get_by_label("Your question").fill("<b>tides</b>")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#detail")).to_have_text(re.compile(r"Estimated wait: about \d+ s"))
    expect(page.locator("#submit")).to_be_disabled()
    for news in ("You are number 1 in the queue", "It is your turn", "Your answer"):
        site.tell("finish")
        headline.to_have_text(news)
    expect(page.locator("#detail")).to_have_text("done: <b>tides</b>")
    expect(page.locator("#submit")).to_be_enabled()


def test_the_button_waits_for_room_and_counts_retry_after_down(page, site):
    crowd = site.arrive(6)
    page.clock.install()
    page.goto(site.url)
    button = expect(page.locator("#submit"))
    button.to_have_text("Waiting for room")
    button.to_be_disabled()
    crowd[-1].close()
    button.to_be_enabled()

    # The page stands still, and so has not heard that somebody else took the last place.
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 600"))
    [rival] = site.arrive(1)
    with page.expect_response("**/ask") as refusal:
        page.evaluate("document.forms[0].requestSubmit()")
    assert refusal.value.status == 429
    seconds = int(refusal.value.headers["retry-after"])
    button.to_have_text(f"Try again in {seconds} s")

    rival.close()
    until(lambda: site.figures()["accepting"])
    page.clock.fast_forward((seconds - 1) * 1000)
    button.to_have_text("Try again in 1 s")
    button.to_be_disabled()
    page.clock.fast_forward(1000)
    button.not_to_contain_text("Try again")
    page.clock.resume()
    button.to_be_enabled()


def test_a_script_on_another_origin_can_read_retry_after(page):
    # The other origin is the example itself, started as its docstring says.
    with (
        serve("uvicorn", "app:app", args=["--app-dir", ROOT / "examples/waiting_room"]) as other,
        running_site(OTHER_ORIGIN=other.url) as site,
    ):
        site.arrive(6)
        page.goto(other.url)
        expect(page.get_by_role("status")).to_have_text("Ready")
        # X-Wait-Id makes the browser send a preflight first, which the full gate must let through.
        status, seconds, milliseconds, problem = page.evaluate(
            """async url => {
                const response = await fetch(url, {method: "POST", headers: {"X-Wait-Id": crypto.randomUUID()}});
                const header = name => response.headers.get(name);
                return [response.status, header("Retry-After"), header("retry-after-ms"), await response.json()];
            }""",
            f"{site.url}/ask",
        )
        assert (status, problem["reason"]) == (429, "queue_full")
        assert 0 <= int(seconds) * 1000 - int(milliseconds) < 1000
        assert sum(site.figures()["shed"].values()) == 1
