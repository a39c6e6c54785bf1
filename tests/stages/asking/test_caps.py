from types import SimpleNamespace

import pytest

from tests.stages.asking.asker import Asker, numbered, request
from tests.teacher import Raw, Status, endpoint, prompt_of
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.endpoints import Endpoints
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking.caps import cost_text
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.asking.respondent import Respondent

ONE_A_WORD = {"input": 0, "output": 1e6}


@pytest.fixture
def asker(tmp_path):
    return Asker(tmp_path)


def test_max_requests_holds_side_by_side_and_the_next_run_goes_on(asker):
    with endpoint(prompt_of) as server:
        with pytest.raises(
            UsageError, match=r"is 7, and this run has made 7 req.*stored"
        ) as caught:
            asker.ask(server, numbered(12), max_requests=7)
        assert (len(server.requests), caught.value.transient) == (7, False)
        assert len(asker.ask(server, numbered(12), max_requests=7)) == 12
        assert len(asker.ask(server, numbered(12), max_requests=0)) == 12
    assert len(server.requests) == 12


def test_a_cap_holds_across_the_stages_of_a_run_and_for_each_field(asker):
    run = {"endpoints": Endpoints(), "max_requests": 5}
    with endpoint(prompt_of) as server:
        asker.ask(server, numbered(3), **run)
        later = asker.respondent(server, **run)
        later.require_budget(later.estimate(numbered(5)))
        with pytest.raises(UsageError, match=r"estimated at 3 requests\. This run has made 3"):
            later.require_budget(later.estimate(numbered(6)))
        with pytest.raises(UsageError, match="has made 5 requests"):
            asker.ask(server, numbered(6), **run)
        asker.ask(server, numbered(10), field="eval.judge", **run)
    assert len(server.requests) == 10


def test_a_try_counts_if_it_was_answered(asker):
    replies = iter([Status(500), "", "fine"])
    with endpoint(lambda _: next(replies)) as server:
        assert asker.ask(server, numbered(1), max_requests=2)[0].text == "fine"
    assert asker.last.spent.requests == 2


def test_max_cost_is_never_passed_and_is_used_up_to_one_worst_case(asker):
    stopped = pytest.raises(UsageError, match=r"at a cost of 16\.00\. The next could cost 5\.00")
    with endpoint(lambda _: "two words") as server, stopped:
        asker.ask(server, numbered(50), price=ONE_A_WORD, max_cost=20, max_tokens=5)
    assert len(server.requests) == 8


def test_max_cost_holds_where_the_server_counts_more_than_it_was_sent(asker):
    usage = {"prompt_tokens": 10_000, "completion_tokens": 1}
    reply = Raw({"choices": [{"message": {"content": "a"}}], "usage": usage})
    with endpoint(lambda _: reply) as server, pytest.raises(UsageError, match="max_cost"):
        asker.ask(server, numbered(50), price={"input": 100, "output": 0}, max_cost=3.5)
    assert len(server.requests) == 3


@pytest.mark.parametrize("cap", [{"max_requests": 8}, {"max_cost": 20, "price": ONE_A_WORD}])
def test_caps_hold_for_a_model_that_runs_here(asker, cap):
    asked = []

    def answer(requests, done):
        asked.extend(requests)
        for place, each in reversed([*enumerate(requests)]):
            done(place, Reply(each.about[0], completion_tokens=2))

    def ask(count):
        spec, local = AskedModel(model="m", max_tokens=5, **cap), SimpleNamespace(identity="m")
        model = PinnedModel.model_construct(field="teacher", spec=spec, local=local)
        run = SimpleNamespace(store=asker.store, endpoints=Endpoints(), redactor=None)
        with Respondent(model, run, asker) as teacher:
            teacher._local = SimpleNamespace(answer=answer)
            return [reply.text for reply in teacher.ask(numbered(count), count, "asking")]

    with pytest.raises(UsageError, match="has made 8 requests"):
        ask(12)
    assert ask(12) == [f"id-q{n}" for n in range(12)]
    assert len(asked) == 12


def test_an_estimate_learns_from_stored_replies(asker):
    with endpoint(lambda _: "three words here") as server:
        teacher = asker.respondent(server, price=ONE_A_WORD)
        before = teacher.estimate([*numbered(4), request("q0")])
        asker.ask(server, numbered(4))
        after = teacher.estimate(numbered(10))
    assert (before.requests, before.stored, before.cost) == (4, 1, 4 * 256)
    assert (after.requests, after.stored, after.prompt_tokens) == (6, 4, 6)
    assert (after.cost, after.saved) == (6 * 3, 4 * 3)


def test_a_small_cost_does_not_read_as_nothing():
    costs = [0, 0.000042, 0.0312, 0.5, 1234.567]
    assert [*map(cost_text, costs)] == ["0.00", "0.000042", "0.0312", "0.50", "1,234.57"]
