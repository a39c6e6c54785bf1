"""The tiny release with captures, and the ways in which people save a sheet."""

import csv
import io
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import openpyxl
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from tests.bench import Bench
from tests.product import xtrain_json
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.calibration import CALIBRATION, Calibration
from xtrain_dagster.inference.command import BUNDLE, Bundle
from xtrain_dagster.stages.data.readers.escapes import unescaped
from xtrain_dagster.traffic.captures import Capture, Captures
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog


def said(text, role="assistant"):
    return {"role": role, "content": text}


@dataclass
class Desk:
    bench: Bench
    capsys: pytest.CaptureFixture
    count: int = 0

    @property
    def home(self):
        return Home.from_environment()

    @property
    def log(self):
        return FeedbackLog(self.home, "tiny")

    def hold_to(self, **answering):
        live = self.home.releases / "tiny" / "live"
        Calibration().write(live / "reports" / "eval_report" / CALIBRATION)
        path = live / "bundle" / BUNDLE
        Bundle.read(path).model_copy(update={"answering": Answering(**answering)}).write(path)

    def capture(self, *answers, **fields):
        """Each is a prompt, its answer and perhaps a confidence. The ids are c1, c2 and so on."""
        captures = []
        for prompt, answer, *confidence in answers:
            self.count += 1
            usual = {"at": datetime.now(UTC), "release": 1, "route": "chat", "seconds": 0.1}
            captures.append(
                Capture(
                    id=f"c{self.count}",
                    messages=(said(prompt, "user"),) if isinstance(prompt, str) else prompt,
                    answer=said(answer) if isinstance(answer, str) else answer,
                    confidence=next(iter(confidence), None),
                    **usual | fields,
                )
            )
        Captures(self.home, "tiny").add(captures)

    def from_server(self, answer_id, prompt, answer, **verdict):
        turns = {"messages": (said(prompt, "user"),), "answer": said(answer)}
        now = datetime.now(UTC)
        self.log.add(
            [Feedback(id=answer_id, at=now, origin="server", release=1, **turns, **verdict)]
        )

    def review(self, *arguments, code=0, recipe="tiny"):
        found, result = xtrain_json(self.capsys, "review", recipe, *arguments)
        assert found == code, result["error"]
        return result

    def sheet(self, *arguments):
        return workbook_rows(self.review(*arguments)["output"])

    def read(self, path, *arguments):
        result = self.review("--read", path, *arguments)
        return result["corrected"], result["right"], result["wrong"]

    def refusal(self, path, *arguments):
        before = self.log.last()
        error = self.review("--read", path, *arguments, code=2)["error"]
        assert self.log.last() == before
        return error

    def verdicts(self):
        """By the last turn of the prompt: the correction, or else the rating."""
        return {
            each.messages[-1]["content"]: each.correction["content"]
            if each.correction
            else each.rating
            for _, each in self.log.entries()
        }


def with_shared_string(path, text, stored):
    """Excel and LibreOffice keep texts in a table of their own. `stored` takes `text`'s place."""
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    part = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{stored}</t></si></sst>'
    inline = f'inlineStr"><is><t>{text}</t></is>'
    with zipfile.ZipFile(path, "w") as book:
        for name, xml in parts.items():
            book.writestr(name, xml.replace(inline, 's"><v>0</v>').replace("</Types>", part))
    return path


def workbook_rows(path):
    header, *rows = openpyxl.load_workbook(path).worksheets[0].values
    rows = ([unescaped(c) if isinstance(c, str) else c for c in row] for row in rows)
    return [dict(zip(header, row, strict=True)) for row in rows]


def filled(rows, column, **by_text):
    """`by_text` has, for each new column, its cells by the text in `column`."""
    return [
        row | {name.replace("_", " "): cells.get(row[column]) for name, cells in by_text.items()}
        for row in rows
    ]


def save(rows, name="back.xlsx", delimiter=",", encoding="utf-8-sig", above=()):
    lines = [*above, [*rows[0]], *([*row.values()] for row in rows)]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(name)
    else:
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(lines)
        Path(name).write_bytes(text.getvalue().encode(encoding, "replace"))
    return name
