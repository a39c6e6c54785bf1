import json
import pickle
from collections import Counter

import pytest
from pydantic import ValidationError

from xtrain_dagster.personal_data.redaction import Redaction, redaction_identity
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.redact import KINDS, Redact

redactor = Redactor(Redaction(kinds=KINDS))


def test_json_stays_json_in_its_own_layout():
    text = '{\n "card":4111111111111111,\n "note" : "caf\\u00e9\\njo@example.com", "n": 1.50 }'
    assert redactor.text(text) == (
        '{\n "card":"[CARD]",\n "note" : "caf\\u00e9\\n[EMAIL]", "n": 1.50 }'
    )


def test_json_within_json_stays_json():
    text = json.dumps({"body": json.dumps({"cards": [4111111111111111.0, 12]})})
    assert json.loads(json.loads(redactor.text(text))["body"]) == {"cards": ["[CARD]", 12]}


def test_a_key_says_what_its_value_is():
    given = {"phones": ["555 0199"], "card": {"number": 4111111111111112}, "total": 5550123}
    expected = {"phones": ["[PHONE]"], "card": {"number": "[CARD]"}, "total": 5550123}
    assert redactor.value(given) == expected
    assert redactor.text(json.dumps(given)) == json.dumps(expected)


def test_addresses_as_keys_lose_none_of_their_values():
    once = redactor.value({"a@example.com": 1, "b@example.com": 2})
    assert once == {"[EMAIL]": 1, "[EMAIL] #2": 2} == redactor.value(once)


@pytest.mark.parametrize("value", [None, True, 1.5, 10**30, "", [], {"a": [{}]}, "\ud800"])
def test_a_value_without_personal_data_comes_back_as_it_was(value):
    assert redactor.value(value) == value


def test_every_text_of_a_turn_is_redacted_and_its_structure_is_not():
    def turn(email, card):
        image = {"type": "image_url", "image_url": {"url": "http://10.0.0.1/a.png"}}
        functions = [
            {"name": "pay", "arguments": {"card": card, "id": email}},
            {"name": "pay", "arguments": json.dumps({"card": card})},
        ]
        return {
            "role": "assistant",
            "name": email,
            "content": [{"type": "text", "text": f"To {email}"}, image],
            "reasoning_content": f"It is {email}.",
            "tool_calls": [{"id": "415-555-2671", "function": each} for each in functions],
            "sender": {"id": email},
            "refusal": None,
        }

    given, counts = turn("jo@example.com", 4111111111111111), Counter()
    assert redactor.turn(given, counts) == turn("[EMAIL]", "[CARD]")
    assert counts == {"email": 5, "card": 2}
    assert given == turn("jo@example.com", 4111111111111111)


@pytest.mark.parametrize(
    ("cued", "again", "expected"),
    [
        ("My SSN is 536228145", "Yes, 536228145 or 536 22 81 45.", "Yes, [SSN] or [SSN]."),
        ("Phone: 4155552671", "I saved 4155552671, 14155552671", "I saved [PHONE], [PHONE]"),
        ("+44 20 7946 0958", "Order (20) 79460958 is in", "Order [PHONE] is in"),
        ("(415) 555-2609", '{"n": 4155552609}', '{"n": "[PHONE]"}'),
        ("My password is Tr0ub4dor3", "No, Tr0ub4dor3 is weak", "No, [API_KEY] is weak"),
        ("Pay with 4539148803436467", "Order 453 914 880 343 646 7", "Order [CARD]"),
        ("IP 10.2.3.4", "version 10.2.3.4, version 10.2.3.45", "version [IP], version 10.2.3.45"),
        ("Phone: 4155552671", "Order 941555526710", "Order 941555526710"),
    ],
)
def test_a_value_that_is_found_once_is_replaced_throughout_its_chat(cued, again, expected):
    assert redactor.texts([cued, again])[1] == again
    first, second = ({"role": "user", "content": text} for text in (cued, again))
    assert redactor.chat([first], [], second)[2][0]["content"] == expected
    assert redactor.chat([second], [first])[0][0]["content"] == expected
    counts = Counter()
    turns = redactor.turns([second, first], counts)
    assert counts.total() == 1 + expected.count("[")
    assert redactor.turns(turns) == turns


def test_a_redactor_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(redactor)).texts(["10.0.0.1", "a"]) == ["[IP]", "a"]


def test_a_key_holds_the_versions_of_the_validators_in_use():
    assert [*redaction_identity(Redaction(kinds=("ip", "card")))["validators"]] == ["python-stdnum"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"kinds": []}, "replaces nothing"), ({"names_model": "a/b"}, "only with names")],
)
def test_settings_without_effect_are_refused(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        Redact(**fields)
    assert Redact(**fields, names=True).names
