"""The chat page loses nothing across tabs and reloads, or when storage fails."""

import json
import time

import chat_templates as t
import pytest
from chat_page import (
    LONG_ANSWER,
    complete_turn,
    delete_chat,
    get_button,
    get_prompt,
    open_second_tab,
    send_message,
    set_system_message,
    wait_for_answer,
    wait_for_partial_answer,
)
from playwright.sync_api import expect
from scripting import script_replies

# As version 0.3 saved it.
LEGACY_CHAT = {
    "id": "12-34",
    "system": "Be brief.",
    "saved": 1_790_000_000_000,
    "messages": [
        {"role": "user", "content": "Old question"},
        {"role": "assistant", "content": "Old *answer*", "reasoning_content": "Hm.", "ending": ""},
        {"role": "user", "content": "Too long", "refused": True},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "",
            "ending": "refused, and left out of later turns",
        },
    ],
}
FILL_STORAGE = """() => {
  for (let length = 1 << 22, index = 0; length; index++) {
    try { localStorage.setItem(index, "x".repeat(length)); } catch { length >>= 1; }
  }
}"""
BLOCK_STORAGE = """for (const name of ["localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


def test_chats_survive_a_reload_until_deleted(client, page):
    with script_replies(client.served, t.PLAIN, "One.", "Two."):
        for question in ("First", "Second"):
            get_button(page, "New chat").click()
            complete_turn(page, question)
    page.reload()
    expect(page.locator(".content")).to_have_text(["Two."])
    expect(page.locator(".open")).to_have_text(["Second", "First"])
    get_button(page, "First").click()
    expect(page.locator(".content")).to_have_text(["One."])
    delete_chat(page, "First")
    page.reload()
    expect(page.locator(".open")).to_have_text(["Second"])
    assert "One." not in page.evaluate("JSON.stringify(localStorage)")


def test_two_tabs_send_in_one_chat_concurrently(client, page, scheduler_gate):
    scheduler_gate.close()
    with script_replies(client.served, t.PLAIN, LONG_ANSWER):
        send_message(page, "From A")
        wait_for_partial_answer(page, scheduler_gate)
        second_page = open_second_tab(page)
        expect(second_page.locator(".content")).to_contain_text("the quick")
        with second_page.expect_response("**/chat/completions"):
            send_message(second_page, "From B")
        scheduler_gate.open_until_idle()
    for tab in (page, second_page):
        expect(tab.locator("[aria-busy=false]")).to_have_count(2)
    answers = page.locator(".content").all_inner_texts()
    assert all(answers)
    page.reload()
    for tab in (page, second_page):
        expect(tab.locator(".user")).to_have_text(["From A", "From B"])
        expect(tab.locator(".content")).to_have_text(answers)


def test_a_chat_deleted_in_another_tab_stays_deleted(client, page, scheduler_gate):
    scheduler_gate.close()
    with script_replies(client.served, t.PLAIN, LONG_ANSWER):
        send_message(page, "Secret")
        wait_for_partial_answer(page, scheduler_gate)
        get_prompt(page).fill("Unsent")
        deleted_url, second_page = page.url, open_second_tab(page)
        delete_chat(second_page, "Secret")
        expect(page.get_by_role("alert")).to_contain_text("deleted in another tab")
        scheduler_gate.open_until_idle()
    page.reload()
    expect(get_prompt(page)).to_have_value("Unsent")
    second_page.goto(deleted_url)
    for tab in (page, second_page):
        expect(tab.locator(".open")).to_have_text(["Draft: Unsent"])
    stored_text = page.evaluate("JSON.stringify(localStorage)")
    assert "Secret" not in stored_text and "quick" not in stored_text


@pytest.mark.parametrize("exit_kind", ["close", "crash"])
def test_a_partial_answer_outlives_its_tab(client, page, scheduler_gate, exit_kind):
    scheduler_gate.close()
    with script_replies(client.served, t.PLAIN, LONG_ANSWER):
        send_message(page, "Hi")
        wait_for_partial_answer(page, scheduler_gate)
        second_page = open_second_tab(page)
        if exit_kind == "crash":  # the tab writes nothing more, and its heartbeat expires
            page.evaluate("() => { Storage.prototype.setItem = () => {}; }")
            second_page.clock.set_fixed_time(time.time() + 60)
        page.close()
        scheduler_gate.open_until_idle()
    second_page.reload()
    answer = wait_for_answer(second_page)
    expect(answer).to_contain_text("the quick")
    expect(answer).to_contain_text("interrupted" if exit_kind == "crash" else "stopped")


def test_each_chat_keeps_its_draft_and_system_message(client, page):
    system_message = page.locator("#system")
    set_system_message(page, "System 1")
    get_prompt(page).fill("one")
    get_button(page, "New chat").click()
    expect(get_prompt(page)).to_have_value("")
    get_prompt(page).fill("two")
    system_message.fill("System 2")  # it keeps the focus, so no `change` event fires
    page.reload()
    for draft, expected_system in (("two", "System 2"), ("one", "System 1")):
        get_button(page, f"Draft: {draft}").click()
        expect(get_prompt(page)).to_have_value(draft)
        expect(system_message).to_have_value(expected_system)
    with script_replies(client.served, t.PLAIN, "Yes."):
        get_button(page, "Send").click()
        wait_for_answer(page)
    page.reload()
    expect(get_prompt(page)).to_have_value("")


def test_two_tabs_keep_separate_drafts_in_one_chat(page):
    get_prompt(page).fill("In A")
    second_page = open_second_tab(page)
    get_prompt(second_page).fill("In B")
    expect(page.locator(".open")).to_have_text(["Draft: In B"])
    for tab, expected in ((page, "In A"), (second_page, "In B")):
        tab.reload()
        expect(get_prompt(tab)).to_have_value(expected)


def test_a_legacy_chat_continues_beside_corrupt_records(client, page):
    records = {
        "flashstream-chat-12-34": json.dumps(LEGACY_CHAT),
        "flashstream-chat-1": "{",
        "flashstream-chat-2": '{"messages": 3}',
        "flashstream/3/turn/1": '{"content": 4}',
    }
    page.evaluate("records => { Object.assign(localStorage, records); }", records)
    page.reload()
    get_button(page, "Old question").click()
    with script_replies(client.served, t.PLAIN, "New answer") as prompts:
        complete_turn(page, "Hi")
    assert prompts == [
        "system: Be brief.|user: Old question|assistant: Old *answer*|user: Hi|assistant: "
    ]
    page.reload()
    expect(page.locator(".content")).to_have_text(["Old answer", "", "New answer"])
    expect(page.locator(".reasoning").first).to_contain_text("Hm.")
    delete_chat(page, "Old question")
    page.reload()
    expect(page.locator(".open")).to_have_count(0)


def test_full_storage_is_reported_and_saved_to_once_space_is_freed(client, page):
    with script_replies(client.served, t.PLAIN, "One. " * 50, "Two."):
        complete_turn(page, "x" * 1000)
        get_button(page, "New chat").click()
        page.evaluate(FILL_STORAGE)
        complete_turn(page, "Second")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    page.locator(".open").last.click()
    get_button(page, "Second").click()
    delete_chat(page, "x" * 60)
    expect(page.get_by_role("alert")).to_have_text("")
    page.reload()
    expect(page.locator(".content")).to_have_text(["Two."])


def test_it_works_with_storage_blocked(client, open_page):
    page = open_page(client, init_script=BLOCK_STORAGE)
    with script_replies(client.served, t.PLAIN, "One.", "Two."):
        complete_turn(page, "First")
        complete_turn(page, "Second")
    expect(page.locator(".content")).to_have_text(["One.", "Two."])
    expect(page.get_by_role("alert")).to_contain_text("storage is full or blocked")
