import pytest

from tests.stages.asking.asker import Asker
from tests.stages.evaluate.judging.judges import by_reference, judging, shown
from tests.stages.evaluate.judging.test_trial import facts
from tests.teacher import Said, endpoint
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.engine import UNENDED
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.evaluate.judging.marking import NOT_ENDED, judged
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task

ITEMS = tuple(facts(3))
TASK = own_task("facts", "suite", "judge", ITEMS)
TEST = test_set.TestSet(task=TASK, items=ITEMS, marking=test_set.Marking())
ANSWERED = TaskScores.of_marks(TASK, [0, 0, 0], (f"{UNENDED}word0x", "It is word1x", "word1x"))


def test_an_answer_that_did_not_end_is_wrong_and_is_not_paid_for(tmp_path):
    with endpoint(judging(by_reference)) as server, Asker(tmp_path).respondent(server) as judge:
        scores = judged(judge, TEST, ANSWERED)
    assert scores.values == (0, 100, 0)
    assert scores.reasons == (NOT_ENDED.reason, "It is True.", "It is False.")
    assert {shown(body).answer for body in server.requests} == {"It is word1x", "word1x"}


def test_a_refusal_never_becomes_a_score(tmp_path):
    with (
        endpoint(lambda _: Said(refusal="No.")) as server,
        Asker(tmp_path).respondent(server) as judge,
        pytest.raises(StageError, match=r"facts: .* item What is code 1.* It refused"),
    ):
        judged(judge, TEST, ANSWERED)
