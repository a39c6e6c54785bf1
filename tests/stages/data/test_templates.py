import json
from functools import cache
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from tests.stages.data.families import FAMILIES, UNUSUAL, family_tokenizer
from tests.stages.data.rig import assistant, system, user
from tests.tiny import SMOL, shared_data
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.rows_file import read_parsed
from xtrain_dagster.stages.data.tokens.encoder import Encoder

REAL = "the real SmolLM2"
EVERY = [*FAMILIES, REAL]
ENDS = {"llama": "<|eot_id|>", "gemma": "<end_of_turn>", "mistral": "</s>"}
CHAT = [system("Be brief."), user("One? 界"), assistant("Two."), user("And?"), assistant("Três 🙂")]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "d", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "é"}}}
CALLING = [user("Add."), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "7"}]
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'


@cache
def opened(name, **variables):
    tokenizer = AutoTokenizer.from_pretrained(SMOL) if name == REAL else family_tokenizer(name)
    return tokenizer, Encoder(tokenizer, Model(name=name, chat_template_kwargs=variables))


def own_ids(tokenizer, turns, **options):
    return tokenizer.apply_chat_template(list(turns), return_dict=False, **options)


def trained(tokenizer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


def as_written(name, reply, last=True):
    """A reply as this family's template writes it, through its end-of-turn token."""
    end = next((end for family, end in ENDS.items() if name.startswith(family)), "<|im_end|>")
    opening = {"qwen3": "<think>\n\n</think>\n\n" * last, "mistral": " "}.get(name, "")
    return opening + reply + end


@pytest.mark.parametrize("name", EVERY)
def test_ids_are_the_tokenizers_own_and_the_loss_is_on_the_replies(name):
    tokenizer, encoder = opened(name)
    turns = CHAT[1:] if name == "gemma" else CHAT
    ids, mask = encoder.conversation(turns)
    assert ids == own_ids(tokenizer, turns)
    expected = [as_written(name, "Two.", last=False), as_written(name, "Três 🙂")]
    assert trained(tokenizer, ids, mask) == expected
    assert encoder.prompt(turns[:-1]) == own_ids(tokenizer, turns[:-1], add_generation_prompt=True)


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "gemma3", "mistral"])
def test_there_is_one_bos(name):
    tokenizer, encoder = opened(name)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    for ids in (encoder.conversation(CHAT)[0], encoder.prompt(CHAT[:2]), encoder.document("a")):
        assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", HERMES),
        ("qwen3", HERMES),
        ("llama3_1", '{"name": "add", "parameters": {"a": "é"}}'),
    ],
)
def test_tool_calls_are_trained_on_and_results_are_not(name, call):
    tokenizer, encoder = opened(name)
    turns = [*CALLING, assistant("Seven.")]
    ids, mask = encoder.conversation(turns, TOOLS)
    assert ids == own_ids(tokenizer, turns, tools=TOOLS)
    expected = [as_written(name, call, last=False), as_written(name, "Seven.")]
    assert trained(tokenizer, ids, mask) == expected


@pytest.mark.parametrize("name", [REAL, "llama3", "gemma", "gemma3"])
def test_a_template_without_tools_gets_them_and_the_saved_one_renders_the_same(name):
    tokenizer, encoder = opened(name)
    turns = [system("Be brief."), *CALLING, assistant("Seven.")]
    ids, mask = encoder.conversation(turns, TOOLS)
    saved = encoder.template.source(has_tools=True, has_system=True)
    assert ids == own_ids(tokenizer, turns, tools=TOOLS, chat_template=saved)
    assert trained(tokenizer, ids, mask) == [as_written(name, HERMES), as_written(name, "Seven.")]
    assert all(text in tokenizer.decode(ids) for text in ("Be brief.", json.dumps(TOOLS[0]), "7"))
    assert own_ids(tokenizer, CHAT[1:], chat_template=saved) == own_ids(tokenizer, CHAT[1:])


@pytest.mark.parametrize("name", UNUSUAL)
def test_no_users_turn_or_tools_result_is_trained_on_however_a_turn_is_closed(name):
    tokenizer, encoder = opened(name)
    turns = [*CALLING, assistant("Seven."), user("And?"), assistant("Eight.")]
    ids, mask = encoder.conversation(turns, TOOLS)
    assert ids == own_ids(tokenizer, turns, tools=TOOLS)
    replies = trained(tokenizer, ids, mask)
    for reply, text in zip(replies, ("é", "Seven.", "Eight."), strict=True):
        assert text in reply
        assert reply.endswith(tuple(map(str, tokenizer.added_tokens_decoder.values())))
        assert not any(other in reply for other in ("7", "And?", "Add."))


def test_qwen3_drops_earlier_reasoning_and_the_last_is_trained_on():
    tokenizer, encoder = opened("qwen3")
    turns = [
        user("a"),
        assistant("One.", reasoning_content="early"),
        user("b"),
        assistant("Two.", reasoning_content="late"),
    ]
    ids, mask = encoder.conversation(turns)
    assert ids == own_ids(tokenizer, turns)
    expected = ["One.<|im_end|>", "<think>\nlate\n</think>\n\nTwo.<|im_end|>"]
    assert trained(tokenizer, ids, mask) == expected


def test_what_the_generation_prompt_fills_in_is_not_trained_on():
    tokenizer, encoder = opened("qwen3", enable_thinking=False)
    assert trained(tokenizer, *encoder.conversation(CHAT))[1] == "Três 🙂<|im_end|>"


@pytest.mark.parametrize("name", EVERY)
def test_a_turn_of_weight_zero_is_not_trained_on(name):
    tokenizer, encoder = opened(name)
    turns = [user("a"), assistant("Two.", weight=0), user("Two."), assistant("Two.")]
    ids, mask = encoder.conversation(turns)
    assert trained(tokenizer, ids, mask) == [as_written(name, "Two.")]
    assert mask.index(True) > len(encoder.prompt(turns[:1]))


@pytest.mark.parametrize("name", EVERY)
def test_text_that_spells_special_tokens_stays_text(name):
    tokenizer, encoder = opened(name)
    added = tokenizer.added_tokens_decoder
    specials = {number: token.content for number, token in added.items() if token.special}
    spelt = f"a {''.join(specials.values())} {encoder.template.generation_prompt} b"
    turns = [user(spelt), assistant(spelt)]
    ids, mask = encoder.conversation(turns)
    harmless = encoder.conversation([user("a"), assistant("b")])[0]
    assert [n for n in ids if n in specials] == [n for n in harmless if n in specials]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(turns, tokenize=False)
    assert trained(tokenizer, ids, mask) == [as_written(name, spelt)]


@pytest.mark.parametrize("name", EVERY)
def test_a_prompt_ends_at_the_turns_boundary_whatever_the_replies_share(name):
    tokenizer, encoder = opened(name)
    prompt = CHAT[1:4]
    for text in ("The sky is blue.", "The sky is green."):
        reply = encoder.reply(prompt, [assistant(text)])
        assert tokenizer.decode(reply) == as_written(name, text)
        joined = encoder.prompt(prompt) + reply
        assert joined == own_ids(tokenizer, [*prompt, assistant(text)])[: len(joined)]


@pytest.mark.parametrize("name", [REAL, "qwen3", "llama3_1", "gemma3"])
def test_real_tool_calls_and_chats_are_masked_turn_by_turn(name):
    tokenizer, encoder = opened(name)
    paths = [
        *shared_data("openai-format").glob("stock_toolcall_*"),
        *shared_data("oasst-zh").glob("*sft*"),
    ]
    rows = [each.as_row() for path in sorted(paths) for each in read_parsed(path)[:30]]
    end = encoder.template.end_of_turn
    for row in rows:
        replies = [turn for turn in row.messages if turn["role"] == "assistant"]
        if name == "llama3_1" and any(len(turn.get("tool_calls", ())) > 1 for turn in replies):
            continue  # which this template refuses
        ids, mask = encoder.conversation(row.messages, row.tools)
        template = encoder.template.source(has_tools=bool(row.tools), has_system=False)
        tools = list(row.tools) or None
        assert ids == own_ids(tokenizer, row.messages, tools=tools, chat_template=template)
        for reply, text in zip(replies, trained(tokenizer, ids, mask), strict=True):
            calls = [call["function"]["name"] for call in reply.get("tool_calls", ())]
            if calls:
                assert all(f'"name": "{called}"' in text for called in calls)
            else:
                body = text.removeprefix("<think>\n\n</think>\n\n")
                assert body.removesuffix(end).strip() == reply["content"].strip()
            assert text.endswith(end)
