import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bench import Bench
from tests.stages.data.rig import Shards, assistant, jaccard, pairs, prose, qa, refusal, said, user
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.stages.data import parallel, source_parser

ROWS = topic_rows(400)
MINHASH = {"data.dedupe.minhash": True}


LINES = st.one_of(
    st.builds(
        lambda text, edit, key: json.dumps(qa(prose(text) + edit, "ok", id=key)),
        st.integers(0, 4),
        st.sampled_from(["", "!", " and so on"]),
        st.sampled_from([None, None, 1, 2]),
    ),
    st.sampled_from(["", " ", "oops", '{"id": 1}', json.dumps(qa("a", "", id=None))]),
)


@settings(max_examples=25)
@given(st.lists(st.lists(LINES, max_size=12), max_size=3), st.sampled_from(["first", "newest"]))
def test_every_line_is_kept_or_dropped_once_with_a_reason(tiny_model, files, keep):
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), tiny_model)
        write_jsonl(bench.data / "base.jsonl", [row | {"id": None} for row in ROWS[:20]])
        for number, lines in enumerate(files):
            (bench.data / f"{number}.jsonl").write_text("\n".join(lines))
        changes = {"data.id_column": "id", "data.max_invalid_fraction": 1, "data.eval_split": 0.1}
        shards = Shards(bench, MINHASH | changes | {"data.dedupe.keep": keep})
    places = {
        (f"{number}.jsonl", at): line
        for number, lines in enumerate(files)
        for at, line in enumerate(lines, 1)
        if line.strip()
    }
    assert shards.metrics["rows_read"] == 20 + len(places)
    assert len(shards.fates) == len(shards.dropped)
    survivors = [json.loads(line) for place, line in places.items() if place not in shards.fates]
    kept = [said(row) for row in shards.train + shards.held]
    assert sorted(kept) == sorted((r["prompt"], r["completion"]) for r in survivors + ROWS[:20])
    assert len(set(kept)) == len(kept)


def test_a_dropped_row_names_its_place_its_twin_and_their_similarity(bench):
    text = prose(1)
    write_jsonl(bench.data / "export-9.jsonl", [qa(text, "ok"), *ROWS[:12]])
    write_jsonl(bench.data / "export-10.jsonl", [qa(text, "ok"), qa(f"Well, {text}", "ok")])
    shards = Shards(bench, MINHASH)
    (original,) = (row.id for row in shards.train if said(row)[0] == text)
    columns = ("file", "line", "reason", "duplicate_of", "similarity")
    similarity = round(jaccard(f"{text} ok", f"well, {text} ok"), 4)
    assert [tuple(map(each.get, columns)) for each in shards.dropped] == [
        ("export-10.jsonl", 1, "exact_duplicate", original, 1.0),
        ("export-10.jsonl", 2, "near_duplicate", original, similarity),
    ]


def test_too_many_invalid_rows_stop_the_run_with_the_first_causes(bench):
    write_jsonl(bench.data / "a.jsonl", [*ROWS[:12], {"title": "x"}, 5])
    message = refusal(bench)
    assert "2 of 14 rows are invalid" in message
    assert "a.jsonl:13: no row format has its columns: title" in message
    assert "a.jsonl:13" in Shards(bench, {"data.max_invalid_fraction": 0.2}).notices


def test_fewer_than_ten_rows_stop_the_run(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:9] * 2)
    message = refusal(bench)
    assert "9 of the 18 read remain (9 exact_duplicate)" in message
    assert "a.jsonl:10: exact_duplicate: it repeats a.jsonl:1" in message


def test_the_wrong_kind_of_data_is_refused_naming_both(bench):
    message = refusal(bench, {"train.method": {"kind": "dpo"}})
    assert "dpo needs preference data, and this is conversation data" in message


def test_one_source_may_mix_formats(bench):
    chats = [{"messages": [user(r["prompt"]), assistant(r["completion"])]} for r in ROWS[5:15]]
    write_jsonl(bench.data / "a.jsonl", ROWS[:10] + chats)
    shards = Shards(bench)
    assert (shards.said, shards.metrics["dropped"]) == (pairs(ROWS[:15]), {"exact_duplicate": 5})


def test_conflicting_answers_are_kept_and_reported(bench):
    write_jsonl(bench.data / "a.jsonl", [qa(prose(1), "yes"), qa(prose(1), "no"), *ROWS[:10]])
    shards = Shards(bench, MINHASH)
    assert (shards.dropped, shards.metrics["conflicting_prompts"]) == ([], 1)
    places = pq.read_table(shards.path / "conflicts.parquet")["place"].to_pylist()
    assert places == ["a.jsonl:1", "a.jsonl:2"]


def test_order_depends_on_the_seed_and_not_on_files_or_shards(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:40])
    first = Shards(bench)
    write_jsonl(bench.data / "a.jsonl", ROWS[20:40][::-1])
    write_jsonl(bench.data / "z.jsonl", ROWS[:20])
    again = Shards(bench, {"data.shard.num_shards": 3})
    assert (len(again.files()), again.train) == (3, first.train)
    assert Shards(bench, {"meta.seed": 1}).train != first.train


def test_the_result_does_not_depend_on_the_number_of_processes(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(source_parser, "BATCH_ROWS", 16)
    monkeypatch.setattr("xtrain_dagster.stages.data.row_table.BATCH_ROWS", 16)
    monkeypatch.setattr("xtrain_dagster.stages.data.tokens.build.TASK_BYTES", 4000)
    rows = [qa(prose(n % 90, 14) + "!" * (n // 90), "ok") for n in range(120)]
    built = []
    for cores in (1, 3):
        monkeypatch.setattr(parallel, "usable_cores", lambda cores=cores: cores)
        bench = Bench(tmp_path / str(cores), tiny_model)
        write_jsonl(bench.data / "a.jsonl", rows)
        changes = MINHASH | {"data.eval_split": 0.2, "data.seq_len": 256}
        shards = Shards(bench, changes, "token_shards")
        built.append((shards.files(), shards.files("token_shards"), shards.dropped))
    assert built[0] == built[1]
    assert len(built[0][2]) == 30


def test_the_page_shows_the_funnel_lengths_and_duplicates_as_text(bench):
    text = f"<script> {prose(1)}"
    write_jsonl(bench.data / "a.jsonl", [qa(text, "ok"), qa(f"{text}!", "ok"), *ROWS[:10]])
    page = (Shards(bench, MINHASH).path / "summary.md").read_text()
    assert "| near\\_duplicate | 1 | 11 |" in page
    assert "| 256 to 511 | 1 |" in page
    assert "a\\.jsonl\\:2\\: \\<script\\>" in page
