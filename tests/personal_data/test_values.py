"""The cards, accounts and addresses are the test values that their standards publish."""

import random
import sys
from collections import Counter

import pytest

from xtrain_dagster.personal_data.redaction import PLACEHOLDERS, Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.redact import KINDS

redact = Redactor(Redaction(kinds=KINDS)).text
MADE_UP = "Made0Up1" * 5
VALUES = {
    "email": [
        "jo@example.com",
        "JO.O'NEIL+bills@MAIL.EXAMPLE.CO.UK",
        "josé@exämple.de",
        "jo_e@corp.local",
        "jo%40example.com",
        r"jo\u0040example.com",
        r"jo\_e@example.com",
        "jo&#64;example.com",
        "ｊｏ＠ｅｘａｍｐｌｅ．ｃｏｍ",
        "jo [at] example [dot] com",
        "4155552671@example.com",
        "jo@np.example.sg",
        "editor@self.com",
    ],
    "card": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "4111.1111.1111.1111",
        "4111 - 1111 - 1111 - 1111",
        "4111\u00a01111\u202f1111\u20111111",
        "4111\u200b1111\u200b1111\u200b1111",
        "４１１１　１１１１　１１１１　１１１１",
        "4111 1111\r\n1111 1111",
        "41111111 11111111",
        "4111/1111/1111/1111",
        "4111%201111%201111%201111",
        "3782 822463 10005",
        "3782 8224 6310 005",
        "30569309025904",
        "6205 5000 0000 0000 004",
        "2223003122003222",
    ],
    "iban": [
        "GB82WEST12345698765432",
        "gb82 west 1234 5698 7654 32",
        "DE89-3704-0044-0532-0130-00",
        "DE89 3704 0044\n0532 0130 00",
        "DE 89 37040044 0532013000",
        "FR14 2004 1010 0505 0001 3M02 606",
        "BE68 5390 0754 7034",
        "NO9386011117947",
        "MT84 MALT 0110 0001 2345 MTLC AST0 01S",
    ],
    "ssn": ["123-45-6789", "536 22 1234", "536.22.1234", "987-65-4321", "536–22–1234"],
    "ip": [
        "203.0.113.7",
        "10.0.0.1",
        "192.168.001.010",
        "2001:db8::1",
        "2001:0DB8:85A3:0000:0000:8A2E:0370:7334",
        "fe80::1ff:fe23:4567:890a",
        "::ffff:192.0.2.128",
    ],
    "phone": [
        "415-555-2671",
        "(415) 555-2671",
        "555.123.4567",
        "415 555 2671",
        "1-800-555-0199 ext. 12",
        "+1 (415) 555-2671",
        "+14155552671",
        "+44 (0)20 7946 0958",
        "+44 20\n7946 0958",
        "+44 7700 900123",
        "+49 30 901820",
        "0044 20 7946 0958",
        "020 7946 0958",
        "(020) 7946 0958",
        "01.99.00.12.34",
        "090-1234-5678",
        "(11) 91234-5678",
        "138 0013 8000",
    ],
    "api_key": [
        *(prefix + MADE_UP for prefix in ("sk-", "sk-proj-", "sk_" + "live_", "ghp_", "hf_")),
        *(prefix + MADE_UP for prefix in ("AIza", "glpat-", "xox" + "b-1-")),
        "AKIA" + "MADEUP00" * 2,
        ".".join(["eyJ" + MADE_UP, "eyJ" + MADE_UP, MADE_UP]),
        "-----BEGIN {0}-----\n{1}\n{1}==\n-----END {0}-----".format("RSA PRIVATE KEY", MADE_UP),
    ],
}
PLACES = [
    "{}",
    "Use {}.",
    "Use {}. Then wait",
    "Is it {}? ({}), [{}] or <{}>!",
    "**{}** and `{}`",
    "7,Jo,{},12.50",
    "| a | {} |",
    "https://example.com/a?b={}&c=1",
    "我的是{}，谢谢",
    r"cut off: \"one\n{}\t",
    "{}, {}",
    "{} {}",
    "{}\n{}",
    "In 2019 we had {} for 3 days",
]
UNCHANGED = [
    "2024-01-15 10:30:45, 15.01.2024 09:15, 01/02/2023 1030, 01 02 2023 10:30",
    "2024-01-15T10:30:45.123456789+02:00",
    "Call on 2024-01-15, call at 10.30, or call 09.00-17.00",
    "open 09.00-12.00 13.00-17.00",
    "1999-2004 2005-2010 and 2019 2020 2021 2022",
    "$4111111111111111, 1,234,567.89, 1 234 567 890, 1.200.000.000 and 12.100.200.000 €",
    "version 1.2.3.4, v10.0.0.1, pkg==1.2.3.4, Chrome/120.0.0.0, 1.2.3.4.5, section 4.1.2.3",
    "ISBN 978-0-306-40615-7, ISBN 0-306-40615-2, ISBN: 0306406152, 9780306406157",
    "0.4111111111111111 and 4111111111111111.5 and 3.14159265358979 at +40.7127760, -74.005974",
    "500-200-1000=-700 and <<100+2000000000=2000000100>> and 2*4111111111111111",
    "order 4111111111111112, Order #123-456-7890, invoice no. 923-45-6789, 112-1234567-1234567",
    "EAN 4222222222222, and call me about order 4155552671",
    '+@pytest.mark.slow +@app.route("/") q@k.transpose(1) X@model.coef_ getty@tty1.service',
    "We had to call 1000000 people. Work: 1254321 J, mobile 2019 2020 2021, card 2023 2024 2025",
    "My boarding pass: AB1234, rule 4.1.2.3, CACHE_KEY=da39a3ee5e6b4b0d3255bfef95601890",
    "curl -u jo:$PASSWORD, password=hash2(x), password=base64.b64decode(x)",
    "A_KEY=user_2024_settings_v2",
    "My card order 1234567890123456 is late",
    "1700000000 1700000000000 1700000000000000 20240115103045",
    "550e8400-e29b-41d4-a716-446655440000 41111111-1111-1111-1111-111111111111",
    "12345678-4111-1111-1111-111111111111",
    "da39a3ee5e6b4b0d4111111111111111afd80709 and de89370400440532013000ab",
    "x[::2], x[1::2], x[2000::2], std::add, dead::beef, 00:1a:2b:3c:4d:5e, 10:20:30",
    "127.0.0.1:8000, 0.0.0.0, ::1 and 255.255.255.0",
    "icon@2x.png, git@example.com:a/b.git, react@18.2.0, x@self.weight, @app.route, 3@$1.50",
    "password = get_password2(), token = tokens[12345678], api_key=os.environ['API_KEY_1']",
    "api_key: YOUR_API_KEY_1, password: ${DB_PASS1}, password=self.password1, max_token: 1000000",
    "My password is incorrect. The secret is well-known. Password: required",
    "sk-learn-is-a-library-for-learning and task-1234567890abcdefghijklmnop",
    "My account is 12345678901234 and it is at 10 of 12 places",
    "-----BEGIN {0}----- starts one, and -----END {0}----- ends it".format("PRIVATE KEY"),
    "tool-calling-682607169c35fbfa9, cache key: da39a3ee5e6b4b0d3255bfef95601890",
    "ZIP 02134-1234 has 8000000 people",
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_is_replaced_whole_however_it_is_typed_and_wherever_it_stands(kind):
    wrong = {}
    for value in VALUES[kind]:
        for place in PLACES:
            counts = Counter()
            found = redact(place.replace("{}", value), counts)
            if (found, counts) != (
                place.replace("{}", PLACEHOLDERS[kind]),
                {kind: place.count("{}")},
            ):
                wrong[value, place] = found
    assert not wrong


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[Jo](mailto:jo@example.com?subject=Hi)", "[Jo](mailto:[EMAIL]?subject=Hi)"),
        ("Write to...jo@example.com.Thanks", "Write to...[EMAIL].Thanks"),
        ("'jo@example.com'", "'[EMAIL]'"),
        ("4111 1111 1111 1111 12/27 123", "[CARD] 12/27 123"),
        ("4111 1111 1111 1111 1227 123", "[CARD] 1227 123"),
        ("4111 1111 1111 1111 123", "[CARD] 123"),
        ("4111111111111111|12|2027|123", "[CARD]|12|2027|123"),
        ("4111111111111111 12/27", "[CARD] 12/27"),
        ("4111 1111 1111 1112 5555 5555 5555 4444and", "4111 1111 1111 1112 [CARD]and"),
        ("1. 415-555-2671, or 555 0199 is my number", "1. [PHONE], or [PHONE] is my number"),
        (f"My key is {'aMadeUpKey1' * 2}", "My key is [API_KEY]"),
        ("<password>" + "MadeUp12</password>", "<password>[API_KEY]</password>"),
        ("12/2027 4111 1111 1111 1111", "12/2027 [CARD]"),
        ("card4111111111111111exp1227", "card[CARD]exp1227"),
        ("Charge my order to 4111111111111111", "Charge my order to [CARD]"),
        ("My card number is 4111 1111 1111 1112.", "My card number is [CARD]."),
        ("my visa: 4111 111 1111 1111 12/27", "my visa: [CARD] 12/27"),
        ("The card I lost was 4111111111111112", "The card I lost was [CARD]"),
        ("卡号是4111111111111112。", "卡号是[CARD]。"),
        ("IBAN: GB82 WEST 1234 5698 7654 33 from now", "IBAN: [IBAN] from now"),
        ("my iban is de8937040044053201300.", "my iban is [IBAN]."),
        ("BE68 5390 0754 7034 2024 rent", "[IBAN] 2024 rent"),
        ("What is your SSN? It's 536221234", "What is your SSN? It's [SSN]"),
        ("http://203.0.113.7:8080/a 10.0.0.0/8", "http://[IP]:8080/a [IP]/8"),
        ("10.0.0.1-10.0.0.9 [2001:db8::1]:443", "[IP]-[IP] [[IP]]:443"),
        ("source:2001:db8::1: refused", "source:[IP]: refused"),
        ("Call me on 555 0199 or 5550198", "Call me on [PHONE] or [PHONE]"),
        ("phoneNumber=4155552671", "phoneNumber=[PHONE]"),
        ("Jo,4155552671,jo@example.com", "Jo,[PHONE],[EMAIL]"),
        ("请联系13800138000谢谢", "请联系[PHONE]谢谢"),
        (f"Authorization: Bearer {MADE_UP}", "Authorization: Bearer [API_KEY]"),
        (f"export MY_API_KEY='{MADE_UP}'", "export MY_API_KEY='[API_KEY]'"),
        (f"/a?token={MADE_UP}&b=1", "/a?token=[API_KEY]&b=1"),
        ("My password is " + "made&up1!", "My password is [API_KEY]"),
        ("postgres://jo:" + "madeup@db.example.com/a", "postgres://jo:[API_KEY]@db.example.com/a"),
        (f"-----BEGIN {'PRIVATE'} KEY-----\n{MADE_UP}\nIt was cut", "[API_KEY]\nIt was cut"),
        ("Call me any time: 4155552671", "Call me any time: [PHONE]"),
        ("Just in case (415) 555-2671", "Just in case [PHONE]"),
        ("The phone number on the order is 4155552671", "The phone number on the order is [PHONE]"),
        ("Reference: 020 7946 0958, id 415-555-2671", "Reference: [PHONE], id [PHONE]"),
        ("Phone: 5551000, or call 5550199 today", "Phone: [PHONE], or call [PHONE] today"),
        ("The SSN for this case: 536221234", "The SSN for this case: [SSN]"),
        ("case 536-22-1234, order 4111111111111111", "case [SSN], order [CARD]"),
        ("The card for this order is 4111111111111112", "The card for this order is [CARD]"),
        ("4111111111111111.12/27", "[CARD].12/27"),
        ("by rule 10.0.0.5, a version from 203.0.113.7", "by rule [IP], a version from [IP]"),
        ("10.0.0.5.443 > 203.0.113.7.22: Flags", "[IP].443 > [IP].22: Flags"),
        (f"AZURE_OPENAI_KEY='{'0123abcd' * 4}'", "AZURE_OPENAI_KEY='[API_KEY]'"),
        (f"mistralKey: {MADE_UP}", "mistralKey: [API_KEY]"),
        ("curl -u jo:" + "madeup localhost", "curl -u jo:[API_KEY] localhost"),
        ("(password: " + "Mäde,Up(3)x!9) then", "(password: [API_KEY]) then"),
        ("Pwd=" + "Made;Up12;User Id=jo", "Pwd=[API_KEY];User Id=jo"),
        ('Sent: {"card": 4111111111111111}', 'Sent: {"card": "[CARD]"}'),
    ],
)
def test_the_words_around_a_value_stay_and_say_what_it_is(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize("text", UNCHANGED)
def test_what_only_looks_like_personal_data_stays(text):
    assert redact(text) == text


def test_a_kind_that_is_kept_does_not_pass_for_another():
    phones = Redactor(Redaction(kinds=("phone",)))
    kept = "Call 536-22-1234, jo@example.com, DE89 3704 0044 0532 0130 00 or "
    assert phones.text(kept + "415-555-2671") == kept + "[PHONE]"


def test_redacting_twice_changes_nothing_more():
    draw = random.Random(0)
    pieces = [value for values in VALUES.values() for value in values]
    pieces += [
        *PLACEHOLDERS.values(),
        *["card", "phone", "ssn", "iban", "order", "password=", "12", "555", "0199"],
    ]
    gaps = ["", " ", " ", ", ", "-", ".", ":", "\n", "@", '"', "\\", "+", "("]
    for _ in range(600):
        text = "".join(draw.choice(pieces) + draw.choice(gaps) for _ in range(draw.randint(1, 6)))
        once, counts = redact(text), Counter()
        assert (redact(once, counts), counts) == (once, {}), text


@pytest.mark.parametrize("unit", ["1", "@", ".", ":", "1.", "a@", "a.", "1:", "sk-", "eyJ", "["])
def test_a_long_row_of_one_sign_does_not_hang(unit):
    """A search that started again at each character would take hours."""
    text = unit * (2**17 // len(unit))
    assert redact(f"{text} jo@example.com") == f"{text} [EMAIL]"


def test_deep_nesting_is_safe_under_a_raised_recursion_limit():
    limit, text = sys.getrecursionlimit(), "[" * 2**17
    sys.setrecursionlimit(10**6)
    try:
        assert redact(f"{text} jo@example.com") == f"{text} [EMAIL]"
    finally:
        sys.setrecursionlimit(limit)
