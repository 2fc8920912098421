"""The page, in Chromium."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from capsight.data.prepare.corrections import read_corrections
from shop import MARKUP, ROWS, await_version, service, set_alias
from team_servers import program

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("service")]
_OFFLINE = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=_OFFLINE)


@pytest.fixture
def page(browser, client, request, tmp_path):
    """No script may fail or open a dialog, and nothing may come from elsewhere."""
    page, faults = browser.new_page(base_url=str(client.base_url)), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request",
        lambda sent: (
            "//127.0.0.1:" in sent.url or sent.url.startswith("data:") or faults.append(sent.url)
        ),
    )
    page.goto("/")
    expect(page.get_by_role("status")).to_contain_text(f"Search {ROWS} images")
    yield page
    folder = Path(os.environ.get("CAPSIGHT_SCREENSHOTS", tmp_path))
    page.screenshot(path=folder / f"{request.node.name}.png")
    page.close()
    assert faults == []


def corrections(shop):
    return [row[:3] for row in read_corrections(shop / "corrections.csv")]


def test_search_filter_and_feedback(page, shop):
    cards = page.locator(".card")
    page.keyboard.type("a red circle\n")
    expect(cards.first).to_contain_text("a red circle")
    page.wait_for_function("() => document.querySelector('.card img').naturalWidth == 128")
    page.get_by_label("kind").select_option("rare's")
    page.get_by_role("searchbox").fill("p5")
    page.keyboard.press("Enter")
    page.wait_for_url("**q=p5*")
    page.reload()
    expect(cards.locator("b")).to_have_text([MARKUP])
    expect(page.get_by_label("kind")).to_have_value("rare's")
    page.get_by_label("Wrong for this search").click()
    expect(page.get_by_label("Wrong for this search")).to_have_attribute("aria-pressed", "true")
    assert corrections(shop) == [("p5", "wrong", "p5")]

    page.get_by_label("price from").fill("100")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Nothing here matches")
    page.get_by_text("Clear the filters").click()
    cards.first.get_by_text("More like this").click()
    expect(cards).to_have_count(24)
    page.get_by_text("Show more").click()
    expect(cards).to_have_count(48)
    page.go_back()
    expect(cards.first).to_contain_text("p5 ·")


def test_an_image_on_a_phone_and_a_failure(page, shop):
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator("#file").set_input_files(shop.parent / "data/33.jpg")
    expect(page.locator(".card").first).to_contain_text("p33 · 1.000")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#file").set_input_files(shop / "params.yaml")
    expect(page.get_by_role("status")).to_contain_text("cannot read params.yaml as an image")
    page.context.set_offline(True)
    page.get_by_role("button", name="Search", exact=True).click()
    expect(page.get_by_role("status")).to_contain_text("The service does not answer")


def test_review_by_keys_with_undo(page, shop):
    page.get_by_role("link", name="Review").click()
    status, blank = page.get_by_role("status"), page.locator(".finding").first
    expect(blank).to_contain_text("blank")
    expect(blank).to_be_focused()
    page.keyboard.type("dk")
    expect(status).to_contain_text("0 findings of 2")
    assert corrections(shop) == [("p121", "drop", ""), ("p120", "keep", "")]
    page.keyboard.type("uu")
    expect(status).to_contain_text("2 findings of 2")
    page.keyboard.type("r")
    expect(blank.get_by_label("New caption")).to_be_focused()
    page.keyboard.type("dark\n")
    expect(blank).to_contain_text("Reworded as dark")
    assert corrections(shop) == [("p121", "reword", "dark")]


def test_compare_with_the_candidate_and_else_with_the_starting_model(page, client, shop):
    page.goto("/?view=compare&q=a+ring&all=1")
    expect(page.locator("h2")).to_have_text(
        ["champion models:/capsight/1", "candidate models:/capsight/2"]
    )
    expect(page.locator(".verdict")).to_contain_text("the champion, models:/capsight/1")
    expect(page.locator(".card")).to_have_count(24)
    set_alias(shop, 2)
    try:
        await_version(client, 2)
        page.reload()
        expect(page.locator("h2").last).to_contain_text("starting model hf:")
        expect(page.locator(".verdict")).to_contain_text("the starting model")
    finally:
        set_alias(shop, 1)
        await_version(client, 1)


def test_it_asks_for_the_key(page, shop, tmp_path):
    arguments = ("models:/capsight/1", "--index", "index")
    with service(*arguments, cwd=shop, env={"CAPSIGHT_API_KEY": "sesame"}) as locked:
        page.goto(f"{locked.base_url}/?q=p3")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        page.wait_for_function("() => document.querySelector('.card img')?.naturalWidth == 128")
        page.goto(f"{locked.base_url}/docs")
        expect(page.get_by_text("/feedback").first).to_be_visible()
