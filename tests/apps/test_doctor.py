from datetime import datetime

from tests.product import xtrain_json


def test_doctor_lists_every_problem_of_a_recipe_that_is_relied_on(bench, capsys):
    bench.recipe(name="well")
    faults = {"data.path": "absent", "hardware": {"gpus": 1}, "train.backend": "axolotl"}
    bench.recipe(faults | {"automation.webhook_env": "UNSET_HOOK"}, name="sick")
    code, report = xtrain_json(capsys, "doctor")
    levels = {each["subject"]: each["level"] for each in report["checks"]}
    assert (code, levels["well"], levels["sick"]) == (0, "ok", "warning")
    code, report = xtrain_json(capsys, "doctor", "sick")
    said = " ".join(each["detail"] for each in report["checks"] if each["level"] == "problem")
    assert code == 2
    assert all(cause in said for cause in ("absent", "mi300x", "axolotl", "UNSET_HOOK is not set"))


def test_status_gives_the_next_tick_in_the_recipes_zone_and_a_broken_recipes_error(bench, capsys):
    bench.recipe({"automation": {"nightly": True, "cron": "30 3 * * *", "timezone": "Asia/Tokyo"}})
    bench.recipe({"hardware.gpus": 4}, name="bad")
    _, report = xtrain_json(capsys, "status")
    bad, tiny = report["recipes"]
    assert "4 GPUs are refused" in bad["error"]
    assert f"{datetime.fromisoformat(tiny['next_tick']):%H:%M%z}" == "03:30+0900"
    assert (tiny["live_release"], tiny["last_run"], report["daemon_running"]) == (None, None, False)
