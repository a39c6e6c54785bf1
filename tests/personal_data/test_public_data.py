import runpy

from tests.paths import ROOT
from tests.tiny import shared_data
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.redact import KINDS

benchmark = runpy.run_path(str(ROOT / "benchmarks" / "personal_data.py"))
redactor = Redactor(Redaction(kinds=KINDS))


def test_nearly_every_marked_value_is_replaced():
    found = benchmark["recall"](shared_data("personal-data") / "texts.jsonl", redactor)
    for kind in ("email", "card", "iban", "ssn", "ip"):
        gone, total = found[kind]
        assert gone >= 0.98 * total > 0, kind
    assert found["name"][0] == 0


def test_banking_queries_and_sums_are_left_alone():
    for path in (shared_data("banking77") / "test.csv", shared_data("gsm8k") / "test.jsonl"):
        changed, total, _ = benchmark["altered"](path, redactor)
        assert changed <= 0.005 * total > 0, path
