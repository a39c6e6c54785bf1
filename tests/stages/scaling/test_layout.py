from itertools import groupby

import pytest
import yaml

from tests.product import xtrain_json
from tests.stages.scaling.configs import example
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.stages.scaling.catalog import find_study, is_study
from xtrain_dagster.stages.scaling.config import Experiment
from xtrain_dagster.stages.scaling.family import Family
from xtrain_dagster.stages.scaling.study import Study

STUDY = {"data": "text", "compute_budgets": [1e19, 1e18, "1e20"]}


def test_a_layout_has_distinct_valid_sizes_around_each_budgets_guess(tmp_path, capsys):
    (tmp_path / "big.yaml").write_text(yaml.safe_dump(STUDY))
    code, facts = xtrain_json(capsys, "scaling", "study", "big.yaml", "--dry-run")
    curves = {c: [*runs] for c, runs in groupby(facts["layout"], lambda r: r["compute_budget"])}
    assert (code, [*curves]) == (0, [1e18, 1e19, 1e20])
    for flops, runs in curves.items():
        configs = [Experiment.model_validate(run["config"]) for run in runs]
        sizes = [config.parameters for config in configs]
        assert len({*sizes}) == 5
        assert sizes[2] == pytest.approx((flops / 120) ** 0.5, rel=0.15)
        assert sizes[-1] / sizes[0] == pytest.approx(8, rel=0.3)
        assert [config.flops for config in configs] == pytest.approx([flops] * 5, rel=0.02)
    assert not Home.from_environment().studies.exists()


def test_a_family_gives_back_the_model_that_it_is_like():
    model = Experiment.model_validate(example()).architecture_config
    family = Family.like(model)
    assert family.member(family.heads_near(model.parameters * 1.01)) == model
    assert family.heads_near(1) == 1


def test_the_rate_can_fall_with_the_width():
    study = Study.model_validate(STUDY | {"training": {"reference_width": 256}})
    for planned in study.lay_out():
        rate = planned.config.optimizer_config.lr_scheduler.peak_value
        assert rate * planned.config.architecture_config.hidden_size == pytest.approx(3e-4 * 256)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"compute_budgets": [1e12]}, "Lower either, or raise the compute"),
        ({"compute_budgets": [1e26]}, "an experiment may have 500,000,000,000"),
        ({"sizes_per_budget": 2}, r"study\.yaml:\d+: sizes_per_budget should be greater"),
        ({"data": {"path": "text", "seq_len": 64}}, "remove seq_len"),
        ({"data": {"path": "text", "generate": "questions"}}, "remove generate"),
        ({"model": {}}, "Did you mean models"),
    ],
)
def test_a_study_that_cannot_be_laid_out_says_why(tmp_path, changes, complaint):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY | changes))
    with pytest.raises(UsageError, match=complaint):
        find_study(Home.from_environment(), "study.yaml").load().study.lay_out()


def test_a_study_is_named_after_its_data_and_remembers_its_options(tmp_path):
    home = Home.from_environment()
    find_study(home, None, "my books.txt", budget_seconds=50).remember(home)
    study = find_study(home, "my_books").load().study
    assert (study.data.path, study.budget_seconds) == (str(tmp_path / "my books.txt"), 50)
    assert find_study(home, "../../x", "text").name == "x"
    with pytest.raises(UsageError, match="The studies are my_books"):
        find_study(home, "other")


def test_a_json_file_is_a_study_only_once_it_has_run_as_one(tmp_path):
    home, file = Home.from_environment(), tmp_path / "s.json"
    assert not is_study(home, file)
    find_study(home, "s.json").remember(home)
    names = ["s.json", "s", "t.yaml", "other/s.json", "s.csv"]
    assert [is_study(home, tmp_path / name) for name in names] == [True] * 3 + [False] * 2
