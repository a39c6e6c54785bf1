"""What a spreadsheet does to a cell is not what a person did."""

import pytest

from xtrain_dagster.apps.review.cells import change_of, correction_in
from xtrain_dagster.apps.review.table import CellError
from xtrain_dagster.pipeline.predict.saved_cells import Cell, imprint_of


def in_csv(text):
    return Cell(text, may_be_converted=True, may_lack_characters=True)


@pytest.mark.parametrize(
    ("was", "now", "change"),
    [
        ("a\nb", "a\r\nb ", "same"),
        ("=1+1", "'=1+1", "same"),
        ("007", "7", "saved"),
        ("1,000.50", "1000,5", "saved"),
        ("true", "WAHR", "saved"),
        ("2024-01-02", "1/2/2024", "saved"),
        ("2020-01-05T10:00:00", "2020-01-05 10:00:00", "saved"),
        ("Monday, January 6, 2020", "1/6/2020", "saved"),
        ("a  \nb", "a\nb", "saved"),
        ("Café 🙂", "Café ??", "saved"),
        ("Café", "CafÃ©", "saved"),
        ("1/2", "2027-01-02", "unclear"),
        ("1.2", "01. Feb", "unclear"),
        ("123456789012", "1.23457E+11", "unclear"),
        ("- milk", "#NAME?", "unclear"),
        ('=UPPER("abc")', "ABC", "unclear"),
        ("Łódź", "Lódz", "unclear"),
        ("退款", "??", "unclear"),
        ("a b c", "a\nb\nc", "edited"),
        ("42", "43", "edited"),
        ("50", "50%", "edited"),
        ("paris", "Paris", "edited"),
    ],
)
def test_a_change_in_a_csv_is_told_by_hashes(was, now, change):
    assert change_of(in_csv(now), [imprint_of(was)], ()) == change


@pytest.mark.parametrize(
    ("was", "now"),
    [("退款", "物流"), ("007", "7"), ("Cafe", "Café"), ("é:\nf?", "é:\n  f?"), ("=A1", "=A2")],
)
def test_a_change_to_a_workbooks_text_that_no_saving_makes_is_a_persons(was, now):
    assert change_of(Cell(now), [imprint_of(was)], ()) == "edited"


@pytest.mark.parametrize(
    ("typed", "label"),
    [
        ("2-Jan", "1-2"),
        ("1-Mar", "MARCH1"),
        ("7.0", "007"),
        ("R?ckgabe", "Rückgabe"),
        ("2-1", "2-1"),
    ],
)
def test_a_label_is_taken_only_where_it_is_certain(typed, label):
    assert correction_in(in_csv(typed), ("1-2", "MARCH1", "007", "Rückgabe")) == label


def test_what_may_be_two_things_or_has_lost_a_letter_is_refused():
    assert change_of(in_csv("7"), [imprint_of("07")], ("07", "7")) == "unclear"
    with pytest.raises(CellError, match="may stand for"):
        correction_in(in_csv("2027-01-02"), ("1-2", "2-1"))
    with pytest.raises(CellError, match="lost characters"):
        correction_in(in_csv("Wroc?aw"), ())
    assert correction_in(in_csv("See a.org/?q=1. Why?"), ()) == "See a.org/?q=1. Why?"
