import sys

import pytest

from xtrain_dagster.base.table import Table


@pytest.fixture
def table(tmp_path, monkeypatch):
    (folder := tmp_path / "plug_ins").mkdir()
    (folder / "sound.py").write_text("ANSWER = 42\n")
    (folder / "broken.py").write_text("import a_library_that_is_missing\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield Table("plug_ins", {"module": "sound", "value": "sound:ANSWER", "broken": "broken"})
    for name in ("plug_ins", "plug_ins.sound"):
        sys.modules.pop(name, None)


def test_a_plug_in_is_imported_only_when_it_is_looked_up(table):
    assert ([*table], "value" in table) == (["module", "value", "broken"], True)
    assert "plug_ins.sound" not in sys.modules
    assert (table["value"], table["module"].ANSWER) == (42, 42)


def test_a_plug_in_that_cannot_be_imported_says_why(table):
    with pytest.raises(ModuleNotFoundError, match="a_library_that_is_missing"):
        table["broken"]
