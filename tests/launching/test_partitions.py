import threading
from concurrent.futures import ThreadPoolExecutor

from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.run import add_adhoc_recipe


def test_runs_that_begin_at_once_may_add_the_same_recipe(tmp_path):
    home, together = Home.from_environment(), threading.Barrier(4)
    names = [f"try_{number}" for number in range(10)]

    def add_all(_):
        # Each has its own instance, as a process would. A shared one takes a lock of its own.
        with open_instance(home) as instance:
            for name in names:
                together.wait(30)
                add_adhoc_recipe(instance, home, tmp_path / f"{name}.yaml")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_all, range(4)))
    with open_instance(home) as instance:
        assert instance.get_dynamic_partitions("adhoc") == names
