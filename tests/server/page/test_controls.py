"""The chat page's controls: sending, stopping, retrying, copying and the API key."""

import re

import chat_templates as t
import pytest
from chat_page import (
    INSECURE_HOST,
    LONG_ANSWER,
    complete_turn,
    get_button,
    get_prompt,
    send_message,
    set_system_message,
    wait_for_answer,
    wait_for_partial_answer,
)
from playwright.sync_api import expect
from scripting import script_replies

import flashstream
from flashstream.server import access

HTML_INJECTION = (
    '<img src=x onerror="document.title=1"> <script>document.title=1</script> '
    "[click](javascript:document.title=1) ![picture](http://image.invalid/leak.png)"
)


def test_a_chat_from_the_keyboard_alone(client, page):
    expect(page.get_by_role("heading")).to_have_text("FlashStream tiny")
    replies = ["<think>Let me see.</think>It is **four**.", "Still 4.", "Bye."]
    with script_replies(client.served, t.AGENT, *replies) as prompts:
        for key in ("Shift+Tab", "Enter", "Tab"):
            page.keyboard.press(key)
        page.keyboard.type("Be brief.")
        for key in ("Tab", "2", "Shift+Enter", "2", "Enter"):
            page.keyboard.press(key)
        answer = wait_for_answer(page)
        expect(answer.locator("strong")).to_have_text("four")
        expect(answer).to_contain_text(
            re.compile(r"\d tok/s · \d+% cache hits · [\d.]+ MB a token")
        )
        expect(answer.get_by_text("Let me see.")).to_be_hidden()
        answer.get_by_text("Reasoning").press("Enter")
        expect(answer.get_by_text("Let me see.")).to_be_visible()
        for key in ("Tab", "Enter"):  # Retry
            page.keyboard.press(key)
        expect(page.locator(".content")).to_have_text(["Still 4."])
        wait_for_answer(page)
        page.keyboard.type("Thanks\n")
        expect(page.locator(".content")).to_have_text(["Still 4.", "Bye."])
    assert prompts[0] == prompts[1] == "system: Be brief.</s>user: 2\n2</s>assistant: "
    assert prompts[2] == prompts[0] + "Still 4.</s>user: Thanks</s>assistant: "


def test_progress_streaming_and_stop(client, page, scheduler_gate, monkeypatch):
    monkeypatch.setattr(
        client.served.engine._scheduler, "_schedule_layer_major", lambda sequences: None
    )
    scheduler_gate.close()
    scheduler_gate.allow_steps(1)
    with script_replies(client.served, t.PLAIN, LONG_ANSWER * 4):
        send_message(page, "dog " * 1500)
        expect(page.get_by_text(re.compile(r"Reading the prompt: \d+ of 1,5\d\d"))).to_be_visible()
        assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
        scheduler_gate.allow_steps(30)
        wait_for_partial_answer(page, scheduler_gate)
        expect(page.get_by_role("progressbar")).to_be_hidden()
        page.keyboard.press("Escape")
        expect(wait_for_answer(page)).to_contain_text("stopped")
        scheduler_gate.open_until_idle()
    page.reload()
    expect(page.locator(".content")).to_contain_text("the quick")


@pytest.mark.parametrize("interruption", ["stop", "reload"])
def test_an_interrupted_retry_keeps_both_answers(client, page, scheduler_gate, interruption):
    with script_replies(client.served, t.PLAIN, "Yes.", LONG_ANSWER):
        complete_turn(page, "Hi")
        scheduler_gate.close()
        get_button(page, "Retry").click()
        wait_for_partial_answer(page, scheduler_gate)
        if interruption == "stop":
            get_button(page, "Stop").click()
        else:
            page.reload()
        expect(page.locator(".content")).to_have_text(["Yes."])
        scheduler_gate.open_until_idle()
    get_button(page, "Version 1 of 2").click()
    page.reload()
    partial_answer = page.locator(".content").inner_text()
    assert partial_answer.startswith("the quick")
    with script_replies(client.served, t.PLAIN, "Ok.") as prompts:
        complete_turn(page, "More")
    assert prompts == [f"user: Hi|assistant: {partial_answer}|user: More|assistant: "]


@pytest.mark.parametrize(
    "response, error_message",
    [
        (None, "The server cannot be reached."),
        ({"status": 400, "body": ""}, "status 400"),
        ({"body": 'data: {"choices": [{"delta": {"content": "N"}}]}\n\n'}, "stream ended"),
    ],
)
def test_a_failed_retry_keeps_the_answer(client, page, response, error_message):
    with script_replies(client.served, t.PLAIN, "Yes."):
        complete_turn(page, "Hi")
    page.route(
        "**/v1/chat/completions",
        lambda route: route.fulfill(**response) if response else route.abort(),
    )
    get_button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text(error_message)
    page.reload()
    expect(page.locator(".content")).to_have_text(["Yes."])


def test_an_answer_continues_while_other_chats_are_opened(client, page, scheduler_gate):
    with script_replies(client.served, t.PLAIN, "One.", LONG_ANSWER):
        complete_turn(page, "First")
        get_button(page, "New chat").click()
        scheduler_gate.close()
        send_message(page, "Second")
        wait_for_partial_answer(page, scheduler_gate)
        for name in ("Second", "New chat", "First"):
            get_button(page, name).click()
        expect(page.locator(".content")).to_have_text(["One."])
        scheduler_gate.open_until_idle()
    get_button(page, "Second").click()
    expect(wait_for_answer(page).locator(".content")).to_have_text(LONG_ANSWER)


def test_a_double_click_is_one_action(client, page, scheduler_gate):
    scheduler_gate.close()
    with script_replies(client.served, t.PLAIN, LONG_ANSWER) as prompts:
        get_prompt(page).fill("Hi")
        get_button(page, "Send").dblclick()
        wait_for_partial_answer(page, scheduler_gate)
        get_prompt(page).fill("A draft")
        get_button(page, "Stop").dblclick()
        expect(wait_for_answer(page)).to_contain_text("stopped")
        scheduler_gate.open_until_idle()
    expect(get_prompt(page)).to_have_value("A draft")
    assert prompts == ["user: Hi|assistant: "]


def test_the_first_click_after_editing_the_system_message_works(client, page):
    with script_replies(client.served, t.PLAIN, "One.", "Two."):
        complete_turn(page, "First")
        get_button(page, "New chat").click()
        complete_turn(page, "Second")
    set_system_message(page, "Be brief.")
    get_button(page, "First").click(delay=150)
    expect(page.locator(".content")).to_have_text(["One."])


@pytest.mark.parametrize("host", ["127.0.0.1", INSECURE_HOST])
def test_an_answer_and_its_code_are_copied(client, open_page, monkeypatch, host):
    monkeypatch.setattr(access, "check_host_and_origin", lambda *_: None)  # as `serve --host` does
    page, code = open_page(client, host), "if x:\n\ty = 2*3*4"
    answer = f"Use **this**:\n\n```py\n{code}\n```"
    assert page.evaluate("isSecureContext") == (host != INSECURE_HOST)
    with script_replies(client.served, t.PLAIN, answer):
        complete_turn(page, "Hi")
    for button_name, expected in (("Copy code", code), ("Copy answer", answer)):
        get_button(page, button_name).click()
        get_prompt(page).clear()
        get_prompt(page).press("ControlOrMeta+V")
        expect(get_prompt(page)).to_have_value(expected)


def test_html_stays_text(client, page):
    with script_replies(client.served, t.AGENT, f"<think>{HTML_INJECTION}</think>{HTML_INJECTION}"):
        answer = complete_turn(page, HTML_INJECTION)
    expect(page.get_by_role("article", name="You")).to_have_text(HTML_INJECTION)
    expect(answer.locator(".content")).to_contain_text(HTML_INJECTION.partition(" ![")[0])
    assert page.locator("body img, body script, a[href^=javascript]").count() == 0
    assert page.title() == "FlashStream"
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_it_prompts_for_the_api_key(served_store, serve, open_page):
    client = serve(flashstream.load(served_store, threads=1, context=512), "s3cret")
    page = open_page(client)
    expect(page.get_by_role("dialog")).to_contain_text("needs its API key")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("key is wrong")
    page.keyboard.press("Escape")
    with script_replies(client.served, t.PLAIN, "Yes."):
        send_message(page, "Hi")
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.type("s3cret\n")
        expect(page.locator(".content")).to_have_text(["Yes."])
    page.reload()
    expect(page.get_by_role("heading")).to_have_text("FlashStream tiny")
    assert "s3cret" not in page.evaluate("JSON.stringify(localStorage)")


def test_it_fits_a_phone(client, open_page):
    viewport = {"width": 320, "height": 568}
    page = open_page(client, viewport=viewport, is_mobile=True, has_touch=True)
    wide_answer = f"{'w' * 90}\n\n```\n{'x' * 90}\n```\n\n{'| cell ' * 14}|\n{'| - ' * 14}|"
    with script_replies(client.served, t.PLAIN, wide_answer):
        get_prompt(page).fill("y" * 90)
        get_button(page, "Send").tap()
        wait_for_answer(page)
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("element => element.scrollWidth") <= 320
    expect(get_button(page, "Send")).to_be_in_viewport(ratio=1)
    expect(page.locator(".open")).to_be_hidden()
    get_button(page, "Chats").tap()
    page.locator(".open").tap()
    expect(page.get_by_role("table")).to_be_visible()
