"""Spaces, samplers and pruning, on trials whose losses the tests make up."""

import math

import pytest

from xtrain_dagster.apps.sweeps.results import table
from xtrain_dagster.apps.sweeps.space import Range, fit, read_search
from xtrain_dagster.apps.sweeps.sweep import Sweep
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.sweep import _search
from xtrain_dagster.pipeline.pruning import Pruner
from xtrain_dagster.pipeline.trial import CurvePoint, Trial

LR, RANK = "train.optimizer.lr", "train.method.r"
RECIPE = {
    "meta": {"project": "tests", "run_name": "tiny"},
    "model": {"name": "tiny"},
    "data": {"source": "local", "path": "data", "eval_split": 0.1},
}


def sweep_in(folder, space, **options):
    search = fit(read_search({"space": space, **options}, "test"), RECIPE, "test")
    return Sweep(Home(folder), folder, "s", RECIPE, search)


def play(sweep, loss=lambda values: 1.0, most=1000, **facts):
    while len(sweep.trials()) < most and (trial := sweep.next_trial()):
        ended = {"state": "complete", "loss": loss(trial.values), **facts}
        trial.model_copy(update=ended).write(sweep.record_of(trial.number))
    return [trial.values for trial in sweep.trials()]


def test_the_command_lines_values_get_the_types_of_their_fields(tmp_path):
    file = tmp_path / "search.yaml"
    file.write_text(f"trials: 3\r\nspace:\r\n  {LR}: [1e-4, 0.0001, 1]\r\n", encoding="utf-16")
    over = [f"{RANK}=4..64:log", "train.optimizer.weight_decay = 0..1", "data.packing=true,no"]
    over += [
        "train.method.target_modules=[q_proj],[q_proj, v_proj]",
        "train.batch.per_device=[16,8]",
    ]
    search = fit(_search(file, over, {"trials": 5, "seed": None}), RECIPE, "test")
    assert (search.trials, search.method) == (5, "tpe")
    assert search.space == {
        LR: [0.0001, 1.0],
        RANK: Range(low=4, high=64, log=True),
        "train.optimizer.weight_decay": Range(low=0, high=1),
        "data.packing": [True, False],
        "train.method.target_modules": [["q_proj"], ["q_proj", "v_proj"]],
        "train.batch.per_device": [8, 16],
    }
    drawn = play(Sweep(Home(tmp_path), tmp_path, "s", RECIPE, search))
    assert all(type(each[RANK]) is int for each in drawn)
    assert all(0 < each["train.optimizer.weight_decay"] < 1 for each in drawn)


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ({"train.optimizer.rl": [1]}, {}, "unknown key train.optimizer.rl"),
        ({LR: [0.1, -1]}, {}, "greater than 0"),
        ({LR: []}, {}, "needs a list"),
        ({LR: {"low": 2, "high": 1}}, {}, "low must be below high"),
        ({LR: {"low": 0, "high": 1, "log": True}}, {}, "above 0"),
        ({LR: {"low": 0.1, "high": 1}}, {}, "needs a budget"),
        ({LR: {"low": 0.1, "high": 1}}, {"sampler": "grid"}, "a grid needs a list"),
        ({LR: [1]}, {"trails": 3}, "unknown key trails"),
        ({"train.batch": [{"per_device": 2}]}, {}, "not one field"),
        ({"train.save_steps": [1, 2]}, {}, "does not change what a trial learns"),
        ({"data.eval_split": [0.1, 0.2]}, {}, "same validation tokens"),
        ({"train.method.beta": [0.1, 0.5]}, {}, "what the validation loss measures"),
        ({"meta.seed": [1, 2]}, {}, "same validation tokens"),
        ({"train.train_on_input": [True, False]}, {}, "same validation tokens"),
        ({"train.method.kind": ["lora", "dpo"]}, {}, "what the validation loss measures"),
    ],
)
def test_a_search_that_cannot_work_is_refused(tmp_path, space, options, words):
    with pytest.raises(UsageError, match=words):
        sweep_in(tmp_path, space, **options)


def test_a_recipe_without_validation_data_is_refused():
    recipe = RECIPE | {"data": {"source": "local", "path": "data"}}
    with pytest.raises(UsageError, match=r"data\.eval_split"):
        fit(read_search({"space": {LR: [1]}}, "test"), recipe, "test")


def test_a_grid_tries_each_point_once_from_the_middle_outwards(tmp_path):
    points = [tuple(v.values()) for v in play(sweep_in(tmp_path, {LR: [2, 3, 1], RANK: [4, 8]}))]
    assert sorted(points) == [(lr, rank) for lr in (1, 2, 3) for rank in (4, 8)]
    assert points[:2] == [(2, 4), (2, 8)]


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_a_sampler_repeats_no_values_and_a_restart_changes_none(tmp_path, sampler):
    def search(name):
        return sweep_in(tmp_path / name, {RANK: {"low": 1, "high": 7}}, sampler=sampler, trials=20)

    whole = play(search("whole"), lambda values: values[RANK])
    play(search("cut"), lambda values: values[RANK], most=3)
    begun = search("cut").next_trial()
    assert search("cut").next_trial() == begun
    assert play(search("cut"), lambda values: values[RANK]) == whole
    assert sorted(each[RANK] for each in whole) == [1, 2, 3, 4, 5, 6, 7]


def test_tpe_closes_in_on_the_best_rate_and_random_does_not(tmp_path):
    def distance(values):
        return abs(math.log10(values[LR]) + 3)

    late = {}
    for sampler in ("tpe", "random"):
        space = {LR: {"low": 1e-9, "high": 1e3, "log": True}}
        drawn = play(sweep_in(tmp_path / sampler, space, sampler=sampler, trials=30), distance)
        late[sampler] = sorted(map(distance, drawn[15:]))[7]
    assert late["tpe"] < late["random"] / 2


def test_the_budgets_and_three_failures_at_the_start_end_a_search(tmp_path):
    space = {RANK: [*range(1, 11)]}
    assert len(play(sweep_in(tmp_path / "a", space, trials=4))) == 4
    assert len(play(sweep_in(tmp_path / "b", space, seconds=25), seconds=10)) == 3
    failing = sweep_in(tmp_path / "c", space)
    assert len(play(failing, lambda _: None, state="failed", error="No disk.")) == 3
    with pytest.raises(StageError, match="No disk"):
        failing.best()
    failing.forget_if_all_failed()
    assert failing.next_trial().number == 1


def test_a_trial_is_pruned_when_behind_the_median_at_the_same_share_of_its_steps(tmp_path):
    def rival(number, scale):
        curve = [CurvePoint(step=10 * n, total=40, loss=scale * (5 - n)) for n in (1, 2, 3, 4)]
        trial = Trial(number=number, values={}, state="complete", curve=curve, loss=scale)
        trial.write(tmp_path / f"{number}.json")

    def verdict(*losses):
        Trial(number=9, values={}).write(record := tmp_path / "9.json")
        try:
            for quarter, loss in enumerate(losses, 1):
                Pruner(record)(2 * quarter, 8, loss)
        except StageError:
            return Trial.read(record).pruned_because
        return None

    rival(1, 1.0)
    assert verdict(99, 99, 99) is None
    assert verdict(1, math.nan) == "diverged after step 4 of 8"
    rival(2, 2.0)  # The medians are now 6, 4.5, 3 and 1.5.
    assert verdict(6.1) == "behind the median at step 2 of 8"
    assert verdict(5.9, 4.6) == "behind the median at step 4 of 8"
    assert verdict(5.9, 4.4, 2.9, 2.8) is None


def test_the_table_never_ranks_a_pruned_trial_above_a_complete_one():
    low = [CurvePoint(step=1, total=4, loss=0.1)]
    trials = [
        Trial(number=1, values={LR: 1e-5}, state="failed", error="Broken.\nMore."),
        Trial(number=2, values={LR: 0.5}, state="pruned", curve=low),
        Trial(number=3, values={LR: 0.123456}, state="complete", loss=2.0),
    ]
    assert table(trials) == [
        ["trial", "state", "validation_loss", LR, "seconds", "note"],
        ["3", "complete", "2.0", "0.1235", "0.0", ""],
        ["2", "pruned", "0.1", "0.5", "0.0", ""],
        ["1", "failed", "", "1e-05", "0.0", "Broken."],
    ]
