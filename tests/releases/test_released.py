from xtrain_dagster.inference.probes import PROBES, Probes
from xtrain_dagster.releases import released as reading
from xtrain_dagster.releases.receipt import read_receipt


def test_an_old_release_whose_probes_differ_has_its_recipes_system_prompt(released, monkeypatch):
    folder = released.folder / "home/releases/tiny/0001"
    bundle, receipt = reading.read_bundle(folder), read_receipt(folder)
    receipt.recipe["data"]["system_prompt"] = "The recipe's."
    monkeypatch.setattr(reading, "read_receipt", lambda _: receipt)
    bundle.model_copy(update={"answering": None}).write(folder / "bundle/bundle.json")
    path = folder / "reports/eval_report" / PROBES
    probes = Probes.read(path)

    def served(*prompts):
        turns = (({"role": "system", "content": each},) for each in prompts)
        items = tuple(probes.items[0].model_copy(update={"messages": each}) for each in turns)
        probes.model_copy(update={"items": items}).write(path)
        return reading.served_answering(folder).system_prompt

    assert served("A row's.", "The recipe's.") == served() == "The recipe's."
    assert served("A row's.", "A row's.") == "A row's."
