from xtrain_dagster.apps.review.variety import pick

CARDS = [f"my card {words}" for words in ("has not arrived", "never arrived here", "arrived late")]
FEES = [f"why this transfer fee {words}" for words in ("so high", "again today", "abroad only")]
ODD = "zebra quilt"


def test_each_common_kind_comes_before_an_oddity_that_is_less_sure():
    picked, _ = pick([ODD, *CARDS, *FEES], [0.9, *[0.7] * 6], 3, [], [])
    assert ({(at - 1) // 3 for at in picked[:2]}, picked[2]) == ({0, 1}, 0)


def test_a_kind_that_the_sheet_has_already_gives_way():
    (at,), _ = pick([*CARDS, *FEES], [0.7] * 6, 1, ["why this transfer fee now and then"], [])
    assert at < 3
