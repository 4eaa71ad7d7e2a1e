"""User actions on the chat page, for its tests in `server/page/`."""

from playwright.sync_api import expect

INSECURE_HOST = "chat.test"  # the browser resolves it to loopback, but does not trust it as such
LONG_ANSWER = "the quick brown fox " * 100


def get_prompt(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send_message(page, text):
    get_prompt(page).fill(text)
    get_prompt(page).press("Enter")


def wait_for_answer(page):
    expect(get_button(page, "Retry")).to_be_visible()
    return page.get_by_role("article", name="Answer").last


def complete_turn(page, text):
    send_message(page, text)
    return wait_for_answer(page)


def wait_for_partial_answer(page, scheduler_gate):
    """Let the model write the start of `LONG_ANSWER`."""
    scheduler_gate.allow_steps(10)
    expect(page.locator(".content").last).to_contain_text("the quick")


def set_system_message(page, text):
    page.get_by_text("System message").click()
    page.get_by_role("textbox", name="System message").fill(text)


def open_second_tab(page):
    second_page = page.context.new_page()
    second_page.goto(page.url)
    return second_page


def delete_chat(page, title):
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, f"Delete {title}").click()
