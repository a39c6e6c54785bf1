"""Documents as other programs write them."""

import io
import random

from docx import Document
from fpdf import FPDF

from xtrain_dagster.stages.data.readers.documents.file import read_passages

SUBJECTS = ["The harbour", "A well-known pilot", "The Anglo-Danish fleet", "Dr. Møller", "The café"]
VERBS = ["repaired", "counted", "sold", "insured", "never saw", "loaded and/or stored"]
THINGS = ["barrels of tar", "ropes", "first-class cabins", "sails", "anchors", "crates of fish"]


def paragraphs(count, seed=0):
    pick = random.Random(seed)

    def sentence():
        what = f"{pick.randrange(2, 900)} {pick.choice(THINGS)}"
        return (
            f"{pick.choice(SUBJECTS)} {pick.choice(VERBS)} {what} in {pick.randrange(1700, 1900)}."
        )

    return [" ".join(sentence() for _ in range(pick.randrange(3, 12))) for _ in range(count)]


def passages(content, name, left_out=None):
    heard = [] if left_out is None else left_out
    data = content.encode() if isinstance(content, str) else content
    return [each.text for each in read_passages(io.BytesIO(data), name, heard.append)]


def as_word(blocks):
    document, file = Document(), io.BytesIO()
    document.sections[0].header.paragraphs[0].text = "Harbour board"
    document.add_heading(blocks[0])
    for block in blocks[1:]:
        document.add_paragraph(block)
    document.save(file)
    return file.getvalue()


class Report(FPDF):
    def header(self):
        self.cell(text="Harbour board, 1901", new_x="LMARGIN")
        self.ln(15)

    def footer(self):
        self.set_y(-12)
        self.cell(text=f"Annual report | {self.page_no() + 6}")


def pdf_of(blocks, *, size=11, page="A4", kind=FPDF):
    pdf = kind(format=page)
    pdf.set_font("Helvetica", size=size)
    pdf.add_page()
    for block in blocks:
        pdf.multi_cell(0, size / 2, block, new_x="LMARGIN", new_y="NEXT")
    return pdf


def as_pdf(blocks, **layout):
    return bytes(pdf_of(blocks, **layout).output())
