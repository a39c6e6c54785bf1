import pytest

from xtrain_dagster.stages.generate.questions import refers_back
from xtrain_dagster.stages.generate.support import why_unsupported

PASSAGE = (
    "The harbour of Skagen was opened by King Frederik in 1907. It cost 1,250,000 kroner and has "
    "three basins, which freeze at -4 degrees and are 7.5 metres deep. "
    + "Boats come in and boats go out. " * 8
    + "Anna Ancher painted the fishermen mending their nets. Christian Krohg did not stay."
)
CHINESE = "斯卡恩港于1907年由国王弗雷德里克开放。港口有三个船坞，渔民在码头修补渔网。"


@pytest.mark.parametrize(
    ("question", "answer", "passage"),
    [
        ("Who opened the harbour of Skagen?", "King Frederik", PASSAGE),
        ("When did Skagen's harbour open?", "Skagen's harbour opened in 1907.", PASSAGE),
        ("What did it cost?", "1250000 kroner", PASSAGE),
        ("How many basins are there?", "3", PASSAGE),
        ("When do they freeze?", "At −4 degrees", PASSAGE),
        (
            "What did Ancher paint in Skagen?",
            "In Skagen she painted fishermen who mend nets",
            PASSAGE,
        ),
        ("Did Ancher or Krohg paint the fishermen?", "Ancher", PASSAGE),
        ("谁开放了斯卡恩港？", "国王弗雷德里克", CHINESE),
        ("斯卡恩港是哪一年开放的？", "1907年", CHINESE),
        ("港口有几个船坞？", "三个", CHINESE),
        ("港口有几个船坞？", "三", CHINESE),
        ("斯卡恩港是哪一年开放的？", "斯卡恩港是1907年开放的。", CHINESE),
    ],
)
def test_an_answer_in_the_passages_words_is_supported(question, answer, passage):
    assert why_unsupported(question, answer, passage) is None


@pytest.mark.parametrize(
    ("question", "answer", "cause"),
    [
        ("Who?", "The harbour of Skagen was opened by King Frederik in 1908", "does not support"),
        ("Who?", "The harbour of Skagen was opened by King Olaf in 1907", "does not support"),
        ("Who?", "The harbour of Skagen was never opened by King Frederik", "does not support"),
        ("Who?", "Olaf opened the harbour of Skagen in 1907 with three basins", "does not support"),
        ("Who opened it in 1908?", "King Frederik in 1908", "does not support"),
        ("Who opened the harbour?", "King Christian", "does not support"),
        ("When did it open?", "190", "does not support"),
        ("How deep are the basins?", "5 metres", "does not support"),
        ("When do they freeze?", "4 degrees", "does not support"),
        ("How many basins are there?", "five basins", "does not support"),
        ("Why was it built?", "To shelter the navy", "does not support"),
        ("What did Anna Ancher paint in Skagen?", "Anna Ancher painted cows", "does not support"),
        ("What is the harbour of Skagen?", "The harbour of Skagen.", "repeats the question"),
        ("Did Krohg stay?", "No.", "bare yes or no"),
        ("Who paid?", "It is not stated in the passage.", "says nothing"),
        ("Who paid?", " ", "says nothing"),
        ("Who paid?", "the", "says nothing"),
    ],
)
def test_any_other_answer_is_not(question, answer, cause):
    assert cause in why_unsupported(question, answer, PASSAGE)


@pytest.mark.parametrize("answer", ["1908年", "四个船坞", "女王玛格丽特", "是的", "国民"])
def test_nor_is_it_in_chinese(answer):
    assert why_unsupported("请问呢？", answer, CHINESE)


@pytest.mark.parametrize(
    ("passage", "right", "wrong"),
    [
        ("Staff can claim them in a week.", "can claim them", "Staff cannot claim them in a week"),
        ("Staff can claim costs each week.", "each week", "Staff can’t claim costs each week"),
        ("Staff cannot claim them.", "Staff can't claim them", "Staff never claim them"),
        ("It costs €500 a year.", "500 euros", "$500"),
        ("The yearly fee rose 15% in May.", "15 per cent", "The yearly fee rose $15 in May"),
        ("It is a source of vitamin C.", "A source of vitamin C", "vitamin A"),
        ("It is paid by finance.", "FINANCE", "IT"),
        ("IT pays for Plan A.", "Plan A", "Plan B"),
        ("Give at most 30 days' written notice.", "30 days", "at least 30 days' written notice"),
        ("The limit is 10⁶ cells.", "10^6 cells", "106 cells"),
        ("Lunch is not provided.", "Lunch is not provided", "Dinner is not provided"),
    ],
)
def test_negations_units_limits_and_letters_must_be_the_passages(passage, right, wrong):
    assert why_unsupported("Which?", right, passage) is None
    assert why_unsupported("Which?", wrong, passage)


@pytest.mark.parametrize(
    ("question", "needs_passage"),
    [
        ("日本文化の特徴は何ですか？", False),
        ("本文の主題は何ですか？", True),
        ("文中提到了谁？", True),
        ("Who must sign the document?", False),
        ("What does the Article 50 procedure start?", False),
        ("Who wrote this document?", True),
        ("Who wrote the article?", True),
    ],
)
def test_a_question_needs_the_passage_only_if_it_speaks_of_it(question, needs_passage):
    passage = "This document says that both parents sign the document."
    assert refers_back(question, passage) is needs_passage
