import threading
from concurrent.futures import ThreadPoolExecutor

from xtrain_dagster.base.home import Home
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.run import add_adhoc_recipe


def test_runs_that_begin_at_once_may_add_the_same_recipe(tmp_path):
    home, together = Home.from_environment(), threading.Barrier(4)
    names = [f"try_{number}" for number in range(10)]

    def add(name):
        together.wait()
        add_adhoc_recipe(instance, home, tmp_path / f"{name}.yaml")

    with open_instance(home) as instance, ThreadPoolExecutor(4) as pool:
        for name in names:
            list(pool.map(add, [name] * 4))
        assert instance.get_dynamic_partitions("adhoc") == names
