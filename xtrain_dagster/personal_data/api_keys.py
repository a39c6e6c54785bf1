"""API keys, tokens, private keys and passwords."""

import re
from collections.abc import Iterator

from xtrain_dagster.personal_data.context import UNSPACED, words_before
from xtrain_dagster.personal_data.plain import Span

PREFIXES = {
    "OpenAI, Anthropic and others": r"sk-(?=[\w-]{0,64}[0-9A-Z])[\w-]{20,}",
    "Stripe": r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{10,}",
    "AWS": r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}",
    "GitLab": r"gl(?:pat|ptt|dt|rt)-[\w-]{20,}(?:\.[0-9a-z]{2}\.[0-9a-z]{9})?",
    "Google": r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}[\w-]|GOCSPX-[\w-]{20,}",
    "Slack": r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}",
    "Hugging Face, Groq, Replicate, npm": r"(?:hf|gsk|r8|npm)_[A-Za-z0-9]{30,}",
    "xAI, Perplexity, NVIDIA, PyPI": r"(?:xai|pplx|nvapi|pypi)-(?=[\w-]{0,64}[0-9A-Z])[\w-]{32,}",
    "SendGrid": r"SG\.[\w-]{16,}\.[\w-]{16,}",
    "Twilio, Databricks": r"(?:SK|dapi)[0-9a-f]{32}\b",
    "Shopify, DigitalOcean": r"(?:shp(?:at|ca|pa|ss)|do[opr]_v1)_[0-9a-fA-F]{32,}",
    "Docker, Linear, Notion, Vault": r"(?:dckr_pat_|lin_api_|ntn_|hvs\.)[\w-]{24,}",
    "Telegram": r"[0-9]{8,10}:AA[\w-]{33}",
    "JSON web tokens": r"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*(?:\.[\w-]{8,}){0,2}",
}
_PREFIXED = re.compile(rf"(?<![\w-])[_-]{{0,3}}({'|'.join(PREFIXES.values())})", re.ASCII)
_LONG_WORD = re.compile(r"[\w-]{15}", re.ASCII)
_WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})", re.ASCII
)
_BEGIN = r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_BLOCK = re.compile(
    rf"{_BEGIN}(?:[^-]*+(?:-(?!----)[^-]*+){{0,16}}-----END [A-Z0-9 ]{{0,48}}-----"
    r"|(?:\s{1,16}(?:[\w-]{1,16}: [^\n]{1,80}|[A-Za-z0-9+/=]{16,})){1,512})"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{16}")
_LOGIN = re.compile(r"://[^\s/:@\"']{0,64}:([^\s/\"']{3,128})@(?=[\w\[])")
_CURL_LOGIN = re.compile(
    r"""\s(?:-[a-zA-Z]{0,4}u|--(?:proxy-)?user)[ =]?["']?[^\s:"']{0,64}:"""
    r"""(?!\$[A-Z_({])([^\s"'`]+)"""
)
_LABELS = ("pass", "pwd", "secret", "token", "key", "bearer", "basic", "credential", "密")
_ASSIGNED = re.compile(
    r"(?:(?P<password>pass(?:word|wd|phrase|wort|code)|pwd|(?<![a-z])pass(?=[\"']?[:=])|密码)"
    r"|(?:api|access|secret|private|auth|account|license|subscription|signing|encryption|master|app"
    r"|client)[_ -]?key(?:_base)?|[?&]key|secret|token|credentials?|密钥"
    r"|(?P<any>(?<![a-z])key|(?-i:Key)))"
    r"(?:[\"'`*\]]{0,2} {0,3}(?::=|=>|[:=>是])|(?: for(?: [\w.]{1,24}){1,3}?)? (?:is|was)\b:?| )"
    r"\*{0,2}\s{0,3}|(?:bearer|authorization\W{1,4}basic) {1,3}",
    re.IGNORECASE | re.ASCII,
)
_QUOTED = re.compile(rf"""(["'`])(?P<value>(?:(?!\1)[^\s{UNSPACED}]){{6,4096}})\1""")
_PIECE = r"(?:[A-Za-z0-9_!#$%*+./:=?@^~-]|&(?!\w{1,32}=))"
_BARE = re.compile(rf"""["'`]?(?P<value>{_PIECE}++)""")
# A password has any letters, and any signs but those that start a call or the next field.
_BARE_PASSWORD = re.compile(
    rf"""["'`]?(?P<value>(?:[^\W_]*+[._][\w.]*+|[A-Za-z]++[0-9]{{0,3}})(?=[(\[])"""
    rf"|(?!\$[({{]){_PIECE}(?:{_PIECE}|[^\W{UNSPACED}]|[§£€]|\(\w{{1,32}}\)"
    r"|(?:(?!\[[A-Z_]+\])[,;|\\()\[\]{}]){1,3}(?=[A-Za-z0-9#$%@^])(?![\w ]{1,32}[=:]))*+)"
)
_OF_NO_LOGIN = re.compile(r"\b(?:boarding|bus|rail|travel|day|season|ski|parking|first|second) $")
_OF_NO_SERVICE = re.compile(
    r"\b(?:cache|primary|foreign|sort|partition|row|object|s ?3|file|storage|hash|idempotency|"
    r"dedupe?|unique|lookup|routing|group|index|public|pub)\W*$"
)
_OF_SOMEONE = re.compile(r"(?:\b(?:my|y?our) |\w[_-]|[a-z])\Z", re.IGNORECASE)
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{16}|-[0-9a-f]{12}")
_CODE = re.compile(
    r"[$%{<\[].*[}>\]]|\$[A-Za-z_]+|\[[A-Z_]+\].*|[A-Za-z_]+[0-9]?(?:\.[A-Za-z_]+[0-9]?)+"
    r"|[a-z]+(?:[_-][a-z]+)+[_-]?[0-9]?|[A-Z]+(?:_[A-Z]+)+_?[0-9]?|[a-z]*[0-9]{1,3}-[a-z]{3,}"
    r"|(?:https?:|\.{0,2}/[a-z]+/|~/).*|(?:new_|old_)?password[12]|[0-9]{4}-..-..(?:T.*)?"
)


def find_api_keys(text: str) -> Iterator[Span]:
    """They may overlap."""
    if "PRIVATE KEY" in text:
        yield from (each.span() for each in _BLOCK.finditer(text) if _BASE64.search(each[0]))
    if _LONG_WORD.search(text):
        for pattern in (_PREFIXED, _WEBHOOK):
            yield from (each.span(1) for each in pattern.finditer(text))
    if "://" in text:
        yield from (each.span(1) for each in _LOGIN.finditer(text) if not _CODE.fullmatch(each[1]))
    if "curl" in text:
        logins = _CURL_LOGIN.finditer(text)
        yield from (each.span(1) for each in logins if not _CODE.fullmatch(each[1]))
    if any(map(text.lower().__contains__, _LABELS)):
        yield from _assigned(text)


def _assigned(text: str) -> Iterator[Span]:
    place = 0
    while label := _ASSIGNED.search(text, place):
        place = label.end()
        bare = _BARE_PASSWORD if label["password"] else _BARE
        if not (value := _QUOTED.match(text, place) or bare.match(text, place)):
            continue
        start, end = value.span("value")
        is_called = text[end : end + 1] in ("(", "[")
        if value.re is bare:
            end = start + len(value["value"].rstrip(".:?*"))
        if not is_called and _is_secret(text[start:end], label):
            yield start, end
            place = end
        elif end - start > 64:  # It is not read again for each label within it.
            place = value.end()


def _is_secret(value: str, label: re.Match[str]) -> bool:
    if len(value) < 6 or len(set(value)) < 4 or _CODE.fullmatch(value):
        return False
    has_digit, has_letter = re.search("[0-9]", value), re.search("[A-Za-z]", value)
    case_changes = len(re.findall("[a-z][A-Z]", value))
    is_random = len(value) >= 12 and 5 * case_changes >= len(value)
    text, start = label.string, label.start()
    if label["any"]:  # Most keys are a table's or a cache's.
        if len(value) < 20 or not has_digit or _OF_NO_SERVICE.search(words_before(text, start)):
            return False
        if _OF_SOMEONE.search(text, max(0, start - 8), start):
            return bool(has_letter and _RANDOM_RUN.search(value))
        return case_changes >= 3 and "/" not in value
    if not label["password"]:
        is_stated = re.search("[:=]", label[0]) and "key" in label[0].lower()
        return is_random or bool(
            has_digit and has_letter and len(value) >= (8 if is_stated else 16)
        )
    if label["password"].lower() == "pass" and _OF_NO_LOGIN.search(words_before(text, start)):
        return False
    if label[0].strip() == label["password"]:  # No sign or verb says that its value comes next.
        return bool(has_digit and has_letter) and len(value) >= 8
    has_sign = re.search(r"[!#$%&*+@^~][A-Za-z]", value)
    return bool(has_digit or (has_letter and has_sign) or is_random or case_changes >= 2)
