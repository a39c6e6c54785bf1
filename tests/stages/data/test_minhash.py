import json
import random
import unicodedata

import numpy as np
import pytest

from tests.stages.data.rig import Shards, assistant, jaccard, prose, qa, system, user
from tests.tiny import shared_data, topic_rows, write_jsonl
from xtrain_dagster.stages.data.dedupe import minhash
from xtrain_dagster.stages.data.dedupe.minhash import choose_bands, near_duplicates, signatures

MINHASH = {"data.dedupe.minhash": True}
FILLER = topic_rows(10)


def normal(text):
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def found_in(texts, threshold):
    return list(near_duplicates(signatures(texts), threshold, texts.__getitem__))


def english():
    rows = map(json.loads, shared_data("dolly/dolly.jsonl").read_bytes().splitlines()[:700])
    return [(f"{row['instruction']} {row['context']}"[:900], row["response"][:600]) for row in rows]


def chinese():
    rows = json.loads(shared_data("oasst-zh/oaast_sft_zh.json").read_bytes())
    return [(row["instruction"], row["output"]) for row in rows]


def three_words():
    rng, words = random.Random(0), " ".join(answer for _, answer in english()).split()
    starts = rng.sample(range(len(words) - 3), 1500)
    return [(" ".join(words[at : at + 2]), words[at + 2]) for at in starts]


def edited(row, rng):
    """With slips anywhere and an opening of its own, which put it on either side of 0.85."""
    text = " ".join(row)
    letters = list(text)
    for _ in range(rng.randrange(1 + len(text) // 45)):
        letters[rng.randrange(len(letters))] = rng.choice(text)
    opening, cut = rng.choices(text, k=rng.randint(1, 3)), len(row[0])
    return normal("".join(opening + letters[:cut])), normal("".join(letters[cut + 1 :]))


def all_pairs(texts):
    """Brute force: every pair's Jaccard similarity, from a matrix of texts by shingles."""
    from scipy.sparse import csr_matrix

    sets = [{text[i : i + 5] for i in range(max(1, len(text) - 4))} for text in texts]
    numbers = {}
    columns = [numbers.setdefault(each, len(numbers)) for one in sets for each in one]
    sizes = np.array([len(one) for one in sets])
    has = csr_matrix((np.ones(len(columns)), columns, np.concatenate(([0], sizes.cumsum()))))
    shared = (has @ has.T).toarray()
    return shared / (sizes[:, None] + sizes - shared)


@pytest.mark.parametrize("method", ["cpt", "lora"], ids=["documents", "conversations"])
@pytest.mark.parametrize("real_rows", [english, chinese, three_words])
def test_planted_edits_against_brute_force(bench, real_rows, method):
    rng, threshold = random.Random(0), 0.85
    originals = [(normal(prompt), normal(answer)) for prompt, answer in real_rows()]
    rows = {" ".join(row): row for row in originals + [edited(row, rng) for row in originals]}
    texts = [text for text, row in rows.items() if all(row)]
    write_jsonl(bench.data / "a.jsonl", [qa(*rows[text], text=text) for text in texts])
    changes = MINHASH | {"train.method": {"kind": method}}
    dropped = np.zeros(len(texts), bool)
    dropped[[line - 1 for _, line in Shards(bench, changes).fates]] = True
    closest = np.tril(all_pairs(texts) * ~dropped, -1).max(axis=1)
    above, well_above = dropped[closest >= threshold], dropped[closest >= threshold + 0.05]
    print(f"{above.mean():.2%} of {len(above)}, {well_above.mean():.2%} of {len(well_above)}")
    assert closest[dropped].min() >= threshold
    assert len(well_above) > 100
    assert above.mean() >= 0.95
    assert well_above.mean() >= 0.99


def test_signatures_estimate_similarity_as_well_as_datasketchs():
    from datasketch import MinHash

    rng = random.Random(0)
    texts = [prose(seed, rng.randint(3, 60)) for seed in range(300)]
    others = [text[: rng.randint(5, len(text))] + prose(-n, 3) for n, text in enumerate(texts, 1)]
    truth = np.array([*map(jaccard, texts, others)])
    ours = (signatures(texts) == signatures(others)).mean(axis=1)
    left, right = (
        MinHash.bulk([[t[i : i + 5].encode() for i in range(len(t) - 4)] for t in side])
        for side in (texts, others)
    )
    theirs = np.array([*map(MinHash.jaccard, left, right)])
    assert abs((ours - truth).mean()) < 0.01
    assert (ours - truth).std() < 1.2 * (theirs - truth).std()


def test_a_signature_does_not_depend_on_its_batch():
    texts = ["a", "abcde", prose(1), "界", prose(2, 9000), "abcd"]
    assert (signatures(texts) == np.concatenate([signatures([text]) for text in texts])).all()


def test_bands_are_chosen_for_recall():
    assert choose_bands(0.85) == (16, 8)


@pytest.mark.parametrize(("threshold", "dropped"), [(0, [1, 2, 3]), (0.99, [1, 2]), (1, [2])])
def test_the_extreme_thresholds_are_legal(threshold, dropped):
    text = prose(1, 400)
    texts = [text, f"{text}!", text, "zzz"]
    assert [row for row, _, _ in found_in(texts, threshold)] == dropped


def test_a_candidate_below_the_threshold_is_kept():
    texts = [prose(1), f"{prose(1)} {prose(2, 9)}"]
    assert 0.8 < jaccard(*texts) < 0.85
    same_signature = signatures(texts[:1] * 2)
    assert list(near_duplicates(same_signature, 0.85, texts.__getitem__)) == []


def test_of_a_chain_the_middle_goes_and_both_ends_stay():
    words = prose(1, 120).split()
    a, b, c = (" ".join(words[start : start + 100]) for start in (0, 7, 14))
    assert min(jaccard(a, b), jaccard(b, c)) > 0.85 > jaccard(a, c)
    assert found_in([a, b, c], 0.85) == [(1, 0, jaccard(a, b))]


def test_where_all_rows_resemble_each_other_the_work_is_linear_and_copies_are_found(monkeypatch):
    confirmed, true_jaccard = [], minhash.jaccard
    monkeypatch.setattr(minhash, "jaccard", lambda *two: confirmed.append(1) or true_jaccard(*two))
    rng = random.Random(0)
    texts = [f"{prose(0)} {rng.randbytes(18).hex()}" for _ in range(2000)]
    assert 0.75 < jaccard(*texts[:2]) < 0.85
    copies = [f"{text} {rng.randbytes(12).hex()}" for text in texts[:300]]
    assert min(map(jaccard, texts, copies)) > 0.9
    found = {row: twin for row, twin, _ in found_in(texts + copies, 0.85)}
    assert len(confirmed) <= minhash.CONFIRMATIONS * 2300
    print(len(found))
    assert sum(found.get(2000 + n) == n for n in range(300)) >= 297


def chat(*turns):
    return {"messages": list(turns)}


def calling(city):
    return assistant("", tool_calls=[{"function": {"name": "weather", "arguments": {"in": city}}}])


LONG, REPLY = prose(1, 200), prose(2)


@pytest.mark.parametrize(
    ("first", "second", "is_duplicate"),
    [
        (qa("Ｗhere is  my CARD?", "Posted."), qa("where is my card?", "posted."), True),
        (qa(LONG, REPLY), qa(LONG, f"{REPLY} Thanks."), True),
        (qa(LONG, "Paris"), qa(LONG, "Lyon"), False),
        (qa(LONG, "It is 1,250."), qa(LONG, "It is 1,260."), False),
        (qa(LONG, prose(3, 9)), qa(LONG, prose(4, 9)), False),
        (chat(user(LONG), calling("Oslo")), chat(user(LONG), calling("Rome")), False),
        (
            chat(system(LONG), user("Lost my card"), assistant("ok")),
            chat(system(LONG), user("Change my PIN"), assistant("ok")),
            False,
        ),
    ],
)
def test_what_varies_is_compared(bench, first, second, is_duplicate):
    write_jsonl(bench.data / "a.jsonl", [first, second, *FILLER])
    expected = {("a.jsonl", 2): "near_duplicate"} if is_duplicate else {}
    assert Shards(bench, MINHASH).fates == expected
