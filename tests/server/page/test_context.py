"""The chat page at the limit of the context."""

import chat_templates as t
import pytest
from chat_page import complete_turn, get_button, set_system_message, wait_for_answer
from playwright.sync_api import expect
from scripting import script_replies

import flashstream
from flashstream.cli.conversation import Conversation

CONTEXT_LENGTH = 512


@pytest.fixture
def client(served_store, serve):
    return serve(flashstream.load(served_store, threads=1, context=CONTEXT_LENGTH))


def test_it_drops_the_same_turns_as_the_terminal(client, page):
    model, questions = client.served, [f"{index} " + "dog " * 60 for index in range(8)]
    conversation, expected_prompts = Conversation(model, "Be brief."), []
    set_system_message(page, "Be brief.")
    with script_replies(model, t.PLAIN, *["Yes."] * len(questions)) as prompts:
        for question in questions:
            messages, dropped_count = conversation.fit_to_context(question, None)
            conversation.add_turn(question, "Yes.", dropped_count)
            expected_prompts.append(model.text.render_chat(messages))
            complete_turn(page, question)
    assert prompts == expected_prompts
    page.reload()
    expect(page.get_by_role("note").last).to_contain_text(f"first {dropped_count // 2} turns")
    expect(page.locator(".content")).to_have_text(["Yes."] * len(questions))


def test_a_chat_continues_after_an_answer_fills_the_context(client, page):
    with script_replies(client.served, t.PLAIN, "dog " * CONTEXT_LENGTH):
        expect(complete_turn(page, "Go")).to_contain_text("cut off")
    with script_replies(client.served, t.PLAIN, "Hello.") as prompts:
        expect(complete_turn(page, "hi")).to_contain_text("Hello.")
    assert prompts == ["user: hi|assistant: "]
    expect(page.get_by_role("note")).to_contain_text("no longer sees the first turn")


def test_retrying_an_answer_that_filled_the_context_drops_turns(client, page):
    with script_replies(client.served, t.PLAIN, "Yes.", "dog " * CONTEXT_LENGTH):
        complete_turn(page, "dog " * 300)
        expect(complete_turn(page, "Go")).to_contain_text("cut off")
    with script_replies(client.served, t.PLAIN, "Done.") as prompts:
        get_button(page, "Retry").click()
        expect(wait_for_answer(page)).to_contain_text("Done.")
    assert prompts == ["user: Go|assistant: "]


@pytest.mark.parametrize("word_count", [CONTEXT_LENGTH, 100_000], ids=["context", "body_limit"])
def test_an_oversized_message_affects_no_other_turn(client, page, word_count):
    with script_replies(client.served, t.PLAIN, "One.", "Two.") as prompts:
        complete_turn(page, "First")
        expect(complete_turn(page, "dog " * word_count)).to_contain_text("rejected")
        expect(page.get_by_role("alert")).to_contain_text("This message is too long")
        complete_turn(page, "Second")
    assert prompts[-1] == "user: First|assistant: One.|user: Second|assistant: "
    expect(page.get_by_role("note")).to_have_count(0)
