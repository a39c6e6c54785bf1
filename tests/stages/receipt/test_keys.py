import shlex
import shutil

import pytest

from tests.product import run_here, xtrain_json
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.stages.receipt.keys import signing_key


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        lambda keys: (keys / "signing.key").unlink(),
        lambda keys: (keys / "signing.key").write_bytes((keys / "signing.key").read_bytes()[:99]),
    ],
    ids=["the folder", "the file", "cut short"],
)
def test_a_lost_key_stops_the_run_until_a_new_one_is_asked_for(released, capsys, harm):
    home = Home.from_environment()
    old = signing_key(home).public.id
    harm(home.root / "keys")
    shutil.rmtree(home.store)
    outcome = run_here("tiny")
    assert (outcome.exit_code, outcome.error.endswith("xtrain new-key")) == (2, True)
    assert not (home.store / "source_rows").exists()
    with pytest.raises(UsageError, match="The signing key"):
        signing_key(home)

    capsys.readouterr()
    assert main(["new-key"]) == 0
    assert signing_key(home).public.id != old
    advice = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  cp ")]
    assert len(advice) == (harm is shutil.rmtree)
    for line in advice:
        shutil.copy(*shlex.split(line)[1:])
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0


def test_a_sound_key_is_never_replaced():
    home = Home.from_environment()
    old = signing_key(home).public.id
    assert main(["new-key"]) == 2
    assert signing_key(home).public.id == old
