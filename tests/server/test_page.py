"""The page at `/`, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.agent import ANSWER, THOUGHT
from tests.support import minicpmv

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=\"document.title='run'\">"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    # No name resolves, so the browser can reach nothing but the server.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(server, browser):
    page = browser.new_page()
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
    page.get_by_label("API key").fill(server.key)
    expect(page.get_by_role("alert")).to_be_hidden()
    yield page
    page.close()
    assert not errors
    assert all(url.startswith((server.url, "data:")) for url in urls)


def say(page, model, text):
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_shows_reasoning_and_keeps_text_as_text(page):
    expect(page.get_by_role("listitem").filter(has_text="embedder")).to_contain_text("embeddings on cpu")
    say(page, "agent", MARKUP)
    expect(page.locator(".note")).to_have_text("5 tokens")
    assert page.locator(".text, .reasoning").all_text_contents() == [MARKUP, THOUGHT, ANSWER]
    assert page.locator("#turns img, #turns b, #turns i").count() == 0
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

    with page.expect_request("**/v1/responses") as second:
        say(page, "agent", "again")
    assert second.value.post_data_json["input"][1] == {"role": "assistant", "content": ANSWER}
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_stop_ends_the_work_and_the_load_is_live(server, page, holding_steps):
    card = page.get_by_role("listitem").filter(has_text="faulty")
    with holding_steps():
        say(page, "slow", "the cat")
        expect(card).to_contain_text("1 running")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped")
    expect(card).to_contain_text("0 running")
    server.wait_until_idle("slow")


def test_an_image_reaches_a_model_that_takes_it_and_an_error_keeps_the_message(page, tmp_path):
    minicpmv.picture(30, 20).save(tmp_path / "picture.png")
    expect(page.get_by_role("button", name="Image")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option("seeing")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files(tmp_path / "picture.png")
    expect(page.locator("#attached img")).to_have_count(1)

    say(page, "llama", "what is it?")
    expect(page.locator(".note.error")).to_contain_text("this model takes only text")
    expect(page.get_by_label("Message")).to_have_value("what is it?")
    say(page, "seeing", "what is it?")
    expect(page.locator(".note").last).to_contain_text("tokens")
    assert "error" not in page.locator(".note").last.get_attribute("class")
