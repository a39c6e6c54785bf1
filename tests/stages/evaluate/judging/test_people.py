import json

import pytest

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.evaluate.judging.people import read_verdicts

ROWS = [
    {"question": "Who?", "references": ["Zoë", "Z, Jr."], "answer": "Zoë", "acceptable": True},
    {"question": "When?", "references": ["1969"], "answer": "", "acceptable": False},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
FILES = {
    "v.jsonl": JSONL,
    "v.json": json.dumps(ROWS),
    "v.csv": "\ufeffQuestion,References,Answer,Acceptable\r\n"
    "Who?,\"['Zoë', 'Z, Jr.']\",Zoë, Yes \r\nWhen?,1969,,NO\r\n",
    "v.tsv": "prompt\tanswer\tprediction\tlabel\n"
    'Who?\t["Zoë", "Z, Jr."]\tZoë\t1\nWhen?\t1969\t\t0\n',
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_the_file_gives_the_same_verdicts(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    read = [(v.attempt, v.is_acceptable) for v in read_verdicts(tmp_path / name)]
    assert [(a.prompt, a.references, a.answer, verdict) for a, verdict in read] == [
        ("Who?", ("Zoë", "Z, Jr."), "Zoë", True),
        ("When?", ("1969",), "", False),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROWS[0] | {"acceptable": "maybe"}, r"v.jsonl:3: its acceptable, 'maybe', is neither"),
        (ROWS[0] | {"acceptable": None}, r"v.jsonl:3: its acceptable, '', is neither"),
        ({"question": "Who?", "acceptable": True}, "v.jsonl:3: it has no column answer"),
        ({"question": "Who?", "answer": "I"}, "v.jsonl:3: it has no column acceptable"),
        ({"answer": "I", "acceptable": True}, "v.jsonl:3: it has no question"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(tmp_path, row, message):
    (tmp_path / "v.jsonl").write_text(JSONL + json.dumps(row))
    with pytest.raises(UsageError, match=message):
        read_verdicts(tmp_path / "v.jsonl")


def test_a_file_with_one_verdict_only_is_refused(tmp_path):
    (tmp_path / "v.jsonl").write_text(json.dumps(ROWS[0]))
    with pytest.raises(UsageError, match="both accepted and rejected"):
        read_verdicts(tmp_path / "v.jsonl")


@pytest.mark.parametrize(
    ("column", "cell", "references"),
    [
        ("reference", "[1, 2, 3]", ("[1, 2, 3]",)),
        ("reference", '["a", "b"]', ('["a", "b"]',)),
        ("expected", [1, 2, 3], ("[1, 2, 3]",)),
        ("answer", "[1, 2, 3]", ("[1, 2, 3]",)),
        ("reference", ["a", "b"], ("a", "b")),
        ("answers", "[1, 2]", ("1", "2")),
    ],
)
def test_a_reference_that_is_a_list_stays_whole(tmp_path, column, cell, references):
    rows = [{"question": "Which?", column: cell, "prediction": "2", "label": n} for n in (0, 1)]
    (tmp_path / "v.json").write_text(json.dumps(rows))
    assert read_verdicts(tmp_path / "v.json")[0].attempt.references == references


def test_each_suite_needs_both_verdicts(tmp_path):
    rows = [*(row | {"suite": "a"} for row in ROWS), ROWS[0] | {"suite": "b"}]
    (tmp_path / "v.json").write_text(json.dumps(rows))
    with pytest.raises(UsageError, match="rejected answers for the suite b"):
        read_verdicts(tmp_path / "v.json")
