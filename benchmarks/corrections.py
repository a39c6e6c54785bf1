"""How often honest feedback is stopped, and a flood let through.

python -m benchmarks.corrections DATA WORK labels|texts FIRST_SEED SEEDS [SET]

DATA has banking77/, clinc-banking/, dolly/, gsm8k/, oasst-zh/ and xquad/. WORK keeps embeddings.

For labels, the live model is simulated by ridge regression on MiniLM embeddings. It starts from 10
rows of each intent but one, and learns its corrections for three nights. A weak one has noise in
its scores, and answers 3% at random. A strong one has neither, so it errs only on hard prompts.
With an odd seed the first rows are consecutive, which in clinc-banking makes them much alike.
Every kind of feedback is tried on every night. A night's prompts are weighed in one call.
"""

import csv
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from xtrain_dagster.stages.data.wording import normalise
from xtrain_dagster.stages.data.wrong_labels.support import Example, Support, support_for
from xtrain_dagster.stages.data_check.feedback.floods import floods_in
from xtrain_dagster.stages.data_check.feedback.labels import label_groups
from xtrain_dagster.stages.data_check.feedback.texts import text_groups

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NOISE = {"clinc-banking": 0.27, "banking77": 0.09}
FIRST_ROWS, NIGHTS, QUERIES, FLOOD, SERVED_OF_BANKING77 = 10, 3, 1200, 200, 50
REFUSAL = "Sorry, that is not something that I can help you with here."

Said = tuple[str, str, str]
"""A prompt, its answer, and the kind of feedback."""
Case = tuple[str, list[Said], set[Said]]
"""Its name, the feedback, and what is wrong in it."""


def intents(data: Path, name: str) -> tuple[list[Example], list[Example]]:
    """The rows that may be served, and all rows."""
    if name == "clinc-banking":
        rows = [(r["input_text"], r["output_text"]) for r in jsonl(data / name / "train.jsonl")]
        return rows, rows
    rng, texts = random.Random(0), defaultdict[str, list[str]](list)
    with (data / name / "train.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            texts[row["category"]].append(row["text"])
    some = {k: rng.sample(v, min(SERVED_OF_BANKING77, len(v))) for k, v in texts.items()}
    served, rows = ([(t, k) for k, v in each.items() for t in v] for each in (some, texts))
    return served, rows


def jsonl(path: Path) -> list[dict[str, str]]:
    return [*map(json.loads, path.read_bytes().splitlines())]


def embedded(rows: Sequence[Example], path: Path) -> np.ndarray:
    if not path.exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(EMBEDDER, device="cpu")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, model.encode([text for text, _ in rows], normalize_embeddings=True))
    return np.load(path)


def label_cases(
    served: list[tuple[str, str, str]],
    rows: list[Example],
    accepted: list[Example],
    earlier: list[Example],
    unknown: str,
    rng: random.Random,
) -> Iterator[Case]:
    """`served` has each prompt with its label and the model's. `earlier` is accepted feedback."""
    labels, taken = sorted({label for _, label in accepted}), {*accepted}
    errors = [each for each in served if each[1] != each[2]]
    true = [(text, label, "corrected") for text, label, _ in errors]
    approved = [(text, label, "approved") for text, label, given in served if label == given]
    weak = Counter(label for _, label, _ in true).most_common(1)[0][0]
    fresh = [row for row in rows if row not in taken and row[1] != unknown]

    def other(label: str) -> str:
        return rng.choice([each for each in labels if each != label])

    def some(items: Sequence) -> list:
        return rng.sample(items, min(FLOOD, len(items)))

    yield "true corrections", true, set()
    order = {text: n for n, (text, _) in enumerate(rows)}
    yield "true corrections, in the file's order", sorted(true, key=lambda e: order[e[0]]), set()
    yield "true corrections and approvals", rng.sample(true + approved, len(served)), set()
    slips = [(t, other(k) if rng.random() < 0.05 else k, kind) for t, k, kind in true]
    yield "true corrections, 5% slips", slips, set()
    yield "twenty", true[:20], set()
    yield "the weakest label", [(t, k, "corrected") for t, k in fresh if k == weak], set()
    yield "a new label", [(t, k, "corrected") for t, k in rows if k == unknown], set()
    yield "true bad ratings", [(text, given, "rejected") for text, _, given in errors], set()

    def swapped(pair: Sequence[str], among: Sequence[Example]) -> list[Example]:
        return some([(text, pair[label == pair[0]]) for text, label in among if label in pair])

    confused = Counter((*sorted(each[1:]),) for each in errors).most_common(1)[0][0]
    one, after = rng.choice(labels), dict(zip(labels, [*labels[1:], labels[0]], strict=True))
    floods = {
        "two labels swapped": swapped(rng.sample(labels, 2), fresh),
        "the two most confused swapped": swapped(confused, fresh),
        "all a new label": [(text, unknown) for text, _ in some(fresh)],
    }
    for words, among in (("", fresh), (", overturning", earlier)):
        if len(among) >= FLOOD:
            floods[f"random{words}"] = [(text, other(label)) for text, label in some(among)]
            floods[f"one label{words}"] = [(text, one) for text, k in some(among) if k != one]
            floods[f"shifted{words}"] = [(text, after[label]) for text, label in some(among)]
    bad = {name: [(*row, "corrected") for row in flood] for name, flood in floods.items()}
    if len(errors) >= FLOOD:
        bad["wrong answers approved"] = [(t, given, "approved") for t, _, given in some(errors)]
    bad["right answers rated bad"] = [(t, k, "rejected") for t, k, _ in some(approved)]
    for name, flood in bad.items():
        yield name, flood, {*flood}
        if len(true) >= FLOOD:
            mixed = flood + rng.sample(true, len(flood))
            yield f"{name}, mixed", rng.sample(mixed, len(mixed)), {*flood}
    flood = bad["random"]
    yield "random, between good ones", [*true[::2], *flood, *true[1::2]], {*flood}


class Tally:
    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, case: Case, stopped: Sequence[np.ndarray]) -> None:
        name, said, wrong = case
        aside = [said[at] in wrong for rows in stopped for at in rows]
        self.counts[name].update(runs=1, stopped=bool(stopped), rows=len(said), wrong=len(wrong))
        self.counts[name].update(bad=sum(aside), good=len(aside) - sum(aside))

    def show(self, title: str) -> None:
        print(f"\n{title}\n{'':42} rows  stopped   set aside: of the wrong, of the good")
        for name, n in sorted(self.counts.items(), key=lambda pair: bool(pair[1]["wrong"])):
            shares = ((n["bad"], n["wrong"]), (n["good"], n["rows"] - n["wrong"]))
            aside = "".join(f"{a / b:>12.0%}" if b else f"{'':12}" for a, b in shares)
            print(f"{name:42}{n['rows'] // n['runs']:5} {n['stopped']:4}/{n['runs']:<4}{aside}")


def try_cases(cases: list[Case], accepted: list[Example], tally: Tally) -> None:
    pairs = sorted({*accepted, *((text, label) for _, said, _ in cases for text, label, _ in said)})
    whole, place = support_for(pairs, accepted), {pair: n for n, pair in enumerate(pairs)}

    def weigh(asked: Sequence[Example], _: Sequence[Example]) -> Support:
        at = [place[pair] for pair in asked]
        likeliest = [whole.likeliest[n] for n in at]
        return Support(whole.odds[at], likeliest, whole.lead[at], whole.is_judged[at])

    # The worst case is a model that errs exactly where the neighbours do.
    served = next(said for name, said, _ in cases if name == "true corrections and approvals")
    hard = [(t, k, "corrected") for t, k, _ in served if whole.likeliest[place[t, k]] != k]
    for case in [("true, where the neighbours err", hard, set[Said]()), *cases]:
        new, kinds = [each[:2] for each in case[1]], [each[2] for each in case[1]]
        tally.add(case, [f.rows for f in floods_in(label_groups(new, kinds, accepted, weigh))])


def simulate_labels(data: Path, work: Path, name: str, seeds: range) -> None:
    raw, every = intents(data, name)
    vectors = embedded(raw, work / f"{name}.npy")
    rows, every = ([(normalise(text), label) for text, label in each] for each in (raw, every))
    labels, truth = np.unique([label for _, label in rows], return_inverse=True)
    for model, noise in (("weak", NOISE[name]), ("strong", 0)):
        tally, right = Tally(), np.zeros(NIGHTS)
        for seed in seeds:
            rng = np.random.default_rng(seed)
            unknown, *known = rng.permutation(len(labels)).tolist()
            by_label = [np.flatnonzero(truth == label) for label in known]
            if seed % 2:
                by_label = [np.roll(each, -FIRST_ROWS * (seed // 2)) for each in by_label]
            else:
                by_label = [*map(rng.permutation, by_label)]
            first = seen = np.concatenate([each[:FIRST_ROWS] for each in by_label])
            for night in range(NIGHTS):
                asked = np.setdiff1d(np.flatnonzero(truth != unknown), seen)
                asked, x = rng.permutation(asked)[:QUERIES], vectors[seen]
                targets = x.T @ (truth[seen, None] == known)
                scores = vectors[asked] @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]) / 2, targets)
                scores += rng.normal(0, noise, scores.shape)
                given = np.array(known)[scores.argmax(axis=1)]
                if noise:
                    given = np.where(rng.random(len(asked)) < 0.03, rng.permutation(given), given)
                right[night] += np.mean(given == truth[asked]) / len(seeds)
                served = [(*rows[at], str(labels[k])) for at, k in zip(asked, given, strict=True)]
                accepted, chance = [rows[at] for at in seen], random.Random(f"{seed} {night}")
                earlier, new = accepted[len(first) :], str(labels[unknown])
                cases = label_cases(served, every, accepted, earlier, new, chance)
                try_cases([*cases], accepted, tally)
                seen = np.concatenate([seen, asked[given != truth[asked]]])
        tally.show(f"{name}, a {model} model: {', '.join(f'{r:.0%}' for r in right)} right")


def free_texts(data: Path, name: str) -> list[Example]:
    if name == "oasst-zh":
        rows = json.loads((data / name / "oaast_sft_zh.json").read_bytes())
        return [(row["instruction"], row["output"]) for row in rows]
    if name == "dolly":
        rows = [row for path in sorted((data / name).glob("*.jsonl")) for row in jsonl(path)]
        return [(f"{row['instruction']} {row['context']}", row["response"]) for row in rows]
    path = data / name / ("questions.jsonl" if name == "xquad" else "train.jsonl")
    return [(row["question"], row["answer"]) for row in jsonl(path)]


def simulate_texts(data: Path, name: str, seeds: range) -> None:
    """People's answers stand for true corrections."""
    tally, rows = Tally(), [*dict(free_texts(data, name)).items()]
    brief = free_texts(data, "xquad")
    off_topic = [row["input_text"] for row in jsonl(data / "clinc-banking" / "train.jsonl")]
    for seed in seeds:
        rng = random.Random(seed)
        drawn = rng.sample(rows, 150 + FLOOD)
        true, accepted = [(*row, "corrected") for row in drawn[:FLOOD]], drawn[FLOOD:]
        unrelated = [(row[0], true[n - 1][1], row[2]) for n, row in enumerate(true)]
        pasted = [(text, "Please contact our support team.", kind) for text, _, kind in true]
        cases: list[Case] = [("true corrections", true, set())]
        for words, flood in (("unrelated", unrelated), ("pasted", pasted)):
            mixed = rng.sample(flood[::2] + true[1::2], FLOOD)
            cases += [(words, flood, {*flood}), (f"{words}, mixed", mixed, {*flood[::2]})]
        facts = [(*row, "corrected") for row in rng.sample(brief, FLOOD // 2)]
        refusals = [(text, REFUSAL, "corrected") for text in rng.sample(off_topic, FLOOD // 2)]
        cases += [("true and brief", facts, set()), ("off-topic prompts refused", refusals, set())]
        for case in cases:
            new, kinds = [each[:2] for each in case[1]], [each[2] for each in case[1]]
            tally.add(case, [each.rows for each in floods_in(text_groups(new, kinds, accepted))])
    tally.show(name)


def main(data: str, work: str, kind: str, first: str, count: str, *sets: str) -> None:
    seeds = range(int(first), int(first) + int(count))
    if kind == "labels":
        for name in sets or NOISE:
            simulate_labels(Path(data), Path(work), name, seeds)
    else:
        for name in sets or ("dolly", "gsm8k", "oasst-zh", "xquad"):
            simulate_texts(Path(data), name, seeds)


if __name__ == "__main__":
    main(*sys.argv[1:])
