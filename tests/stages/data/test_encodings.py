import gzip
import io
import json
from pathlib import Path

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import qa, read, texts
from tests.stages.data.sentences import CODE_PAGES, ROWS
from xtrain_dagster.base import charsets as encoding
from xtrain_dagster.base.charsets import decode
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.values import BadFileError

PLAIN = qa("How do I reset my password? " * 20, "Open the settings and choose it there.")
BEYOND_A_BLOCK = [PLAIN] * 600


def pairs(rows):
    return [(row["prompt"], row["completion"]) for row in rows]


@pytest.mark.parametrize("language", ROWS)
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "array.json"])
def test_a_code_page_and_utf_16_give_the_rows_of_their_utf_8_twin(language, name):
    text = forms.TEXTS[name](ROWS[language]).replace("\n", "\r\n")
    twin = read(text.encode(), name)
    assert texts(twin) == pairs(ROWS[language])
    for saved_as in (CODE_PAGES[language], "utf-16", "utf-32"):
        assert read(text.encode(saved_as), name) == twin, saved_as
        assert decode(text.encode(saved_as)) == text, saved_as


def test_polish_is_not_read_as_western_text():
    content = (Path(__file__).parent / "files/polish-cp1250.csv").read_bytes()
    question = "Jak zmienić hasło do konta numer {}, które założyłem wcześniej?"
    assert texts(read(content, "a.csv")) == [(question.format(n), "dostęp") for n in range(12)]


@pytest.mark.parametrize("language", ROWS)
def test_a_code_page_is_found_late_in_a_file_and_among_much_english(language):
    beside = [qa(PLAIN["prompt"] + row["prompt"], row["completion"]) for row in ROWS[language]]
    rows = BEYOND_A_BLOCK + beside
    content = gzip.compress(forms.table(rows).encode(CODE_PAGES[language]))
    assert texts(read(content, "a.csv.gz")) == pairs(rows)


def test_an_early_quotation_mark_does_not_decide_the_code_page():
    rows = [qa("What’s new?", "Nothing"), *BEYOND_A_BLOCK, *ROWS["Polish"]]
    assert texts(read(forms.table(rows).encode("cp1250"), "a.csv")) == pairs(rows)


@pytest.mark.parametrize("word", ["café", "£5", "it’s", "25°C", "naïve", "a\xa0b", "São Paulo"])
@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_one_late_accent_is_read_right(word, saved_as):
    text = forms.table([*BEYOND_A_BLOCK, qa(f"Is the {word} in the list?", "Yes, it is there.")])
    assert decode(text.encode(saved_as)) == text


def test_ascii_that_looks_like_an_escape_stays_as_typed():
    text = "prompt,completion\nWhat does ~{abcd~} print?,\x1b$B\n"
    assert decode(text.encode()) == text


def test_a_column_is_found_by_its_name_in_a_code_page():
    text = forms.table(ROWS["Russian"], "\t").replace("prompt\tcompletion", "вопрос\tответ")
    parsed = read(text.encode("cp1251"), "a.txt", columns={"input": "вопрос", "output": "ответ"})
    assert texts(parsed) == pairs(ROWS["Russian"])


@pytest.mark.parametrize("saved_as", ["utf-8", "gbk", "utf-16", "utf-16-be"])
def test_a_block_may_end_inside_a_character(monkeypatch, saved_as):
    text = json.dumps([PLAIN, *ROWS["Chinese"]], ensure_ascii=False)
    for size in range(150, 156):
        monkeypatch.setattr(encoding, "BLOCK_BYTES", size)
        assert decode(text.encode(saved_as)) == text


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1250", "utf-16"])
def test_rows_come_before_a_large_file_is_read_to_its_end(saved_as):
    text = forms.table(ROWS["Polish"]) + forms.table([PLAIN] * 100) * 400
    file = io.BytesIO(text.encode(saved_as))
    records = read_records(file, "a.csv", Hints())
    assert next(records) == (2, ROWS["Polish"][0])
    assert file.tell() < 17 << 20 < len(text)


@pytest.mark.parametrize("language", ROWS)
def test_a_lost_byte_of_utf_8_costs_its_row_and_changes_no_other(language):
    content = forms.table(ROWS[language]).encode()
    at = next(at for at, byte in enumerate(content) if byte > 127)
    damaged = content[:at] + content[at + 1 :]
    parsed = read(damaged, "a.csv")
    assert texts(parsed) == ["invalid", *pairs(ROWS[language][1:])]
    assert "damaged" in parsed[0].detail
    with pytest.raises(UnicodeError):
        decode(damaged)


@pytest.mark.parametrize(("most", "rest"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_line_in_another_encoding_than_its_file_is_dropped(most, rest):
    content = forms.jsonl(ROWS["French"]).encode(most) + forms.jsonl([qa("Où ?", "Là")]).encode(
        rest
    )
    assert texts(read(content, "a.jsonl")) == [*pairs(ROWS["French"]), "invalid"]


def test_a_short_chinese_line_is_kept_though_its_bytes_are_also_utf_8():
    rows = [*ROWS["Chinese"], qa("Thanks", "谢谢")]
    assert texts(read(forms.table(rows).encode("gbk"), "a.csv")) == pairs(rows)


def test_utf_16_that_was_cut_short_is_refused():
    content = forms.table(ROWS["French"]).encode("utf-16")[:-1]
    with pytest.raises(UnicodeError):
        decode(content)
    with pytest.raises(BadFileError, match="damaged or cut short"):
        read(content, "a.csv")
