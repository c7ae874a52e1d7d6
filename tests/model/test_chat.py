from support.tiny_models import CHAT_TEMPLATE, build_tokenizer

from allm.model.chat import find_user_turns, render_chat


def test_generation_prompt_closes_reasoning_block_that_template_forces():
    tokenizer = build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
    text = render_chat(tokenizer, [{"role": "user", "content": "Real?"}], "", add_generation_prompt=True)
    assert text.endswith("assistant\n<think>\n\n</think>\n\n")


def test_find_user_turns_returns_each_user_message():
    tokenizer = build_tokenizer()
    turns = [("system", "Be brief."), ("user", "One\nline?"), ("assistant", "user\n"), ("user", "Two?")]
    text = render_chat(tokenizer, [{"role": role, "content": content} for role, content in turns], "")
    assert [text[start:end] for start, end in find_user_turns(tokenizer, text)] == ["One\nline?", "Two?"]
