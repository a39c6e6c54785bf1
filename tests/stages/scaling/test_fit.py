import json

import pytest

from benchmarks.scaling.fit_speed import LAW, noisy_runs, reference_minimum
from tests.product import xtrain_json
from tests.tiny import shared_data
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.scaling.catalog import load_experiment
from xtrain_dagster.stages.scaling.fit import AS_GIVEN, fit_points
from xtrain_dagster.stages.scaling.isoflop import fit_isoflop
from xtrain_dagster.stages.scaling.parametric import GRID
from xtrain_dagster.stages.scaling.runs import Point, read_points
from xtrain_dagster.stages.scaling.target import ConfigTemplate, plan_target


def on_curves(factors, budgets=(1e18, 1e19, 1e20)):
    """Runs of the known law, at these multiples of its best size."""
    return [
        Point(parameters=n, tokens=c / 6 / n, compute_budget=c, final_loss=LAW.loss(n, c / 6 / n))
        for c in budgets
        for n in (LAW.best_size(c) * factor for factor in factors)
    ]


@pytest.fixture(scope="module")
def noisy_fit():
    return fit_points(noisy_runs(250, 0.01), AS_GIVEN, 60)


@pytest.mark.parametrize(
    ("method", "a", "k", "ends", "targets"),
    [
        ("min_point", 0.46868, 1.16341, (762_093_419, 12_148_905_329), (7.0054e10, 2.0612e11)),
        ("parabola", 0.51458, 0.133169, (6.0822e8, 1.4999e10), (9.1144e10, 2.9806e11)),
    ],
)
def test_the_isoflop_fits_match_the_published_table(method, a, k, ends, targets):
    points, _ = read_points(shared_data("isoflops/isoflops_curves.json"))
    isoflop, warnings = fit_isoflop(points, 20)
    law = getattr(isoflop, method)
    assert (law.a, law.k) == pytest.approx((a, k), rel=1e-5)
    assert (law.optima[0].parameters, law.optima[-1].parameters) == pytest.approx(ends, rel=5e-5)
    assert [*map(law.parameters, (1e23, 1e24))] == pytest.approx(targets, rel=5e-5)
    assert law.intervals["a"][0] < a < law.intervals["a"][1]
    assert not warnings


def test_the_parametric_fit_recovers_a_known_law_from_noisy_runs(noisy_fit):
    law = noisy_fit.parametric
    assert (law.E, law.alpha, law.beta) == pytest.approx((1.69, 0.34, 0.28), rel=0.05)
    assert pytest.approx((406.4, 410.7), rel=0.25) == (law.A, law.B)
    for name, true in LAW:
        low, high = law.intervals[name]
        assert low < true < high
    assert 0.005 < law.intervals["alpha"][1] - law.intervals["alpha"][0] < 0.06
    assert noisy_fit.isoflop is None


def test_scipy_finds_no_lower_minimum_from_the_grid(noisy_fit):
    assert len(GRID) == 4500
    lowest = reference_minimum(noisy_fit.runs, GRID[::53])
    assert lowest * 0.99 < noisy_fit.parametric.objective <= lowest * (1 + 1e-9)


def test_a_few_diverged_runs_do_not_move_the_law():
    runs = noisy_runs(60, 0.002)
    runs[:4] = [run.model_copy(update={"final_loss": 9.0}) for run in runs[:4]]
    law = fit_points(runs, AS_GIVEN, 0).parametric
    assert (law.E, law.alpha, law.beta) == pytest.approx((1.69, 0.34, 0.28), rel=0.05)


def test_the_best_size_is_the_laws_minimum_at_that_budget():
    size = LAW.best_size(6e20)
    losses = [LAW.loss(n, 1e20 / n) for n in (size * 0.99, size, size * 1.01)]
    assert losses[1] == min(losses)


@pytest.mark.parametrize(
    ("factors", "advice"), [((2, 4, 8), "Add smaller"), ((0.1, 0.2, 0.4), "Add larger")]
)
def test_a_minimum_at_the_edge_gets_a_warning(factors, advice):
    warnings = fit_isoflop(on_curves(factors), 0)[1]
    assert sum(advice in text and "edge" in text for text in warnings) == 3
    assert sum("parabola's minimum" in text for text in warnings) == 3
    assert not fit_isoflop(on_curves((0.3, 1, 3)), 0)[1]


def test_a_parabola_that_opens_downward_is_left_out():
    runs = on_curves((0.3, 1, 3))
    runs[1] = runs[1].model_copy(update={"final_loss": 9.0})
    isoflop, warnings = fit_isoflop(runs, 0)
    assert [each.compute_budget for each in isoflop.parabola.optima] == [1e19, 1e20]
    assert any("no minimum" in text for text in warnings)


def test_too_few_runs_are_refused():
    with pytest.raises(UsageError, match="A fit needs 6 different runs"):
        fit_points(on_curves((0.5, 1, 2), [1e18]) * 2, AS_GIVEN, 0)


def test_a_target_beyond_the_most_tokens_has_a_size_and_no_config(noisy_fit):
    target = plan_target(noisy_fit, 1e25, "parametric", ConfigTemplate())
    assert target.ready is None
    assert any("no ready config" in text for text in target.warnings)
    with pytest.raises(UsageError, match="Try --method parametric"):
        plan_target(noisy_fit, 1e22, "parabola", ConfigTemplate())


def test_the_command_plans_a_run_for_mi300x_hours(tmp_path, capsys):
    runs = [run.model_dump(exclude={"tokens"}) for run in on_curves((0.25, 0.5, 1, 2, 4))]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    options = ["--mi300x-hours", 100, "--utilization", 0.4, "--resamples", 20]
    code, facts = xtrain_json(capsys, "scaling", "fit", "runs.json", *options)
    flops, target = 100 * 3600 * 1307.4e12 * 0.4, facts["target"]
    assert (code, facts["warnings"], target["flops"]) == (0, [], pytest.approx(flops))
    assert {name: facts["parametric"][name] for name in dict(LAW)} == pytest.approx(dict(LAW), 1e-3)
    assert facts["isoflop"]["min_point"]["a"] == pytest.approx(0.28 / 0.62)
    assert target["parameters"] == pytest.approx(LAW.best_size(flops), rel=1e-3)
    config, warnings = load_experiment(tmp_path / facts["files"]["config"])
    assert (config.flops, warnings) == (pytest.approx(flops, rel=0.02), [])
    true = LAW.loss(config.parameters, config.total_train_tokens)
    assert target["ready"]["predicted_loss"] == pytest.approx(true, rel=1e-4)
    assert (tmp_path / facts["files"]["plot"]).read_bytes().startswith(b"\x89PNG")
    assert len(read_points(tmp_path / facts["files"]["fit"])[0]) == 15


@pytest.mark.parametrize(
    "options",
    [
        ["--target-flops", "nan"],
        ["--target-flops", "-1"],
        ["--target-flops", "1e20", "--mi300x-hours", "1"],
        ["--mi300x-hours", "1", "--utilization", "35"],
        ["--utilization", "0.3"],
    ],
)
def test_a_senseless_target_is_refused(capsys, options):
    code, facts = xtrain_json(capsys, "scaling", "fit", "runs.csv", *options)
    assert code == 2
    assert options[-2] in facts["error"]


@pytest.mark.parametrize(
    "text",
    [
        "parameters,compute_budget,final_loss\n1500000,9e15,3.125\n",
        "\ufeffMy runs\r\n\r\nFinal Loss;Parameters;Compute Budget\r\n3,125;1.500.000;9,00E+15\r\n",
        'name,parameters,compute_budget,final_loss\na,"1,500,000",9000000000000000, 3.125\n',
        '{"parameters": 1.5e6, "compute_budget": "9e15", "final_loss": 3.125}\n',
    ],
)
def test_runs_are_read_as_people_save_them(tmp_path, text):
    path = tmp_path / ("runs.json" if text[0] == "{" else "runs.csv")
    path.write_text(text, newline="")
    point = Point(parameters=1.5e6, compute_budget=9e15, final_loss=3.125, tokens=1e9)
    assert read_points(path) == ([point], [])


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("0,9e15,3", "parameters should be a positive number"),
        ("1e6,lots,3", "compute_budget should be a positive number, not 'lots'"),
        ("1e6,9e15,-3", "final_loss should be a positive number"),
        ("150.000,9e15,3", "parameters is 150.000, which may mean thousands"),
        ("1e6,0.5,3", "it has less than one token"),
    ],
)
def test_a_bad_run_is_refused_by_its_line(tmp_path, row, complaint):
    (tmp_path / "runs.csv").write_text(f"parameters,compute_budget,final_loss\n1e6,9e15,3\n{row}")
    with pytest.raises(UsageError, match=rf"runs\.csv:3: {complaint}"):
        read_points(tmp_path / "runs.csv")


def test_a_run_without_a_loss_is_left_out_with_a_warning(tmp_path):
    rows = "parameters,compute_budget,final_loss\n1e6,9e15,3\n2e6,9e15,\n3e6,9e15,NaN\n"
    (tmp_path / "runs.csv").write_text(rows)
    points, (warning,) = read_points(tmp_path / "runs.csv")
    assert len(points) == 1
    assert warning.endswith("runs.csv:3: runs left out for having no loss: 2.")
