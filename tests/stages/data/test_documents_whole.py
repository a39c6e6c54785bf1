"""No reader loses or changes what a document says, unless it tells of it."""

import io
import zipfile

import pypdfium2 as pdfium
import pytest
from docx import Document
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image

from tests.stages.data.documents import Report, as_pdf, paragraphs, passages, pdf_of

W = nsdecls("w")


def read(content, name):
    heard = []
    return " ".join(passages(content, name, heard)), heard


@pytest.mark.parametrize(
    ("markdown", "text"),
    [
        ("Use a <script> tag.\n\nPay soon.", None),
        ("<script> tags **run**.\n\nPay soon.", "<script> tags run. Pay soon."),
        (
            'Add <script src="a.js"> first.\n\n`</script>`',
            'Add <script src="a.js"> first. </script>',
        ),
        ("Mail <first>.<last>@corp.com a List<String>, or copy <object> to it.", None),
        ('<a name="top">A <b>bold</b><br>step <s>back</s>', "A bold step"),
        ("<details>\n\nPay soon.\n\n</details>", "Pay soon."),
        ("---\nNote: read.\n\nPay soon.\n\n---\n\nEnd", "Note: read. Pay soon. End"),
        (
            "---\ntitle: a: b\nmade on: May\n\ntags:\n- a\n  - b\n---\nPay.\n\n---\n\nEnd",
            "Pay. End",
        ),
        ("+++\ntitle = 'a'\n+++\nPay.", "Pay."),
        ("Open[^1].\n\n[^1]: Mondays", None),
    ],
)
def test_markdown_keeps_what_only_looks_like_markup(markdown, text):
    assert read(markdown, "a.md") == (text or " ".join(markdown.split()), [])


@pytest.mark.parametrize(
    ("html", "text"),
    [
        (
            "<h2><button>When?</button></h2><p hidden=until-found>Noon<button>Buy</button>",
            "When? Noon",
        ),
        ("<button aria-controls=a>When?</button><div id=a hidden>Noon</div>", "When? Noon"),
        ("<ul><li hidden><p>old<li>Leave<li>Pay</ul><p hidden>x<p>End", "Leave Pay End"),
        ("<table><tr hidden><td>old<td>older<tr><td>May<td>4</table>", "May 4"),
        ("<ul><li hidden>old<ul><li>older</li></ul></li><li>Pay</li></ul>", "Pay"),
        ("<div><header><h2>Refunds</h2></header>14 days</div>", "Refunds 14 days"),
        ("10<sup>6</sup> or 10<sup>-6</sup> by the 4<sup>th</sup>", "10^6 or 10^-6 by the 4th"),
    ],
)
def test_html_keeps_what_a_reader_of_the_page_can_see(html, text):
    assert read(html, "a.html") == (text, [])


def test_a_lone_dash_before_a_number_is_its_sign():
    assert read("Balance:\n- 500 euros", "a.txt")[0] == "Balance: - 500 euros"
    assert read("Bring:\n- 2 ropes\n- 3 sails", "a.txt")[0] == "Bring: 2 ropes 3 sails"


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word_of(blocks, numbering=()):
    document, file = Document(), io.BytesIO()
    document.styles["Emphasis"].font.hidden = True
    for block in blocks:
        document.element.body.insert(-1, parse_xml(f"<w:p {W}>{block}</w:p>"))
    document.part.numbering_part.element.extend(map(parse_xml, numbering))
    document.save(file)
    return file.getvalue()


def test_word_gives_what_it_shows():
    ruby = f"<w:rt>{run('toe')}</w:rt><w:rubyBase>{run('tow')}</w:rubyBase>"
    shown = {
        run("Fee ") + f'<w:fldSimple w:instr="REF a">{run("450")}</w:fldSimple>': "Fee 450",
        run("20") + '<w:r><w:br w:type="page"/><w:t>30</w:t><w:cr/></w:r>' + run("40"): "20 30 40",
        run("20", "<w:dstrike/>") + run("25", '<w:vanish w:val="0"/>'): "25",
        run("Ask 90.") + run("Take 60.", "<w:vanish/>"): "Ask 90.",
        run("Or 80.") + run("Or 50.", '<w:rStyle w:val="Emphasis"/>'): "Or 80.",
        run("10") + run("6", '<w:vertAlign w:val="superscript"/>'): "10^6",
        f"<w:r><w:ruby>{ruby}</w:ruby></w:r>": "tow",
    }
    assert read(word_of(shown), "a.docx") == (" ".join(shown.values()), [])


def test_word_tells_of_the_text_that_it_cannot_give():
    file = io.BytesIO(word_of([run("Fee") + f"<w:permStart/><w:novel>{run('450')}</w:novel>"]))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("word/diagrams/data1.xml", "<a/>")
    assert read(file.getvalue(), "a.docx") == ("Fee", ["SmartArt", "the text in <novel>"])


def test_items_have_the_numbers_that_word_shows():
    def item(text, depth=0, list_id=90):
        place = f'<w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/>'
        return f"<w:pPr><w:numPr>{place}</w:numPr></w:pPr>{run(text)}"

    forms = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "%3)"), ("upperRoman", "%4")]
    levels = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="{4 if at == 3 else 1}"/><w:numFmt w:val="{form}"/>'
        f'<w:lvlText w:val="{label}"/></w:lvl>'
        for at, (form, label) in enumerate(forms)
    )
    anew = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    numbering = [
        f'<w:abstractNum {W} w:abstractNumId="90">{levels}</w:abstractNum>',
        f'<w:num {W} w:numId="90"><w:abstractNumId w:val="90"/></w:num>',
        f'<w:num {W} w:numId="91"><w:abstractNumId w:val="90"/>{anew}</w:num>',
    ]
    blocks = [item("Open"), item("tap", 1), run("Wait"), item("Start"), item("pump", 1)]
    blocks += [item("fore", 2), item("aft", 2), item("keel", 3)]
    blocks += [item("Again", 0, 91), item("End", 0, 91)]
    assert read(word_of(blocks, numbering), "a.docx")[0] == (
        "1. Open 1.1 tap Wait 2. Start 2.1 pump a) fore b) aft IV keel 1. Again 2. End"
    )


@pytest.mark.parametrize("under_heading", [0, 10])
def test_the_first_lines_of_pages_that_are_alike_are_no_header(under_heading):
    pdf, lines = pdf_of([]), []
    for number, seats in enumerate((20, 20, 50, 30, 40)):
        lines += [f"Room {101 + number}", f"Seats: {seats} people", "It has a stage."]
        for line, height in zip(lines[-3:], (25 - under_heading, 31, 37), strict=True):
            pdf.text(25, height, line)
        pdf.add_page()
    assert read(bytes(pdf.output()), "a.pdf") == (" ".join(lines), [])


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_page_that_is_drawn_turned_reads_as_an_upright_one(degrees):
    blocks, file = paragraphs(14), io.BytesIO()
    document = pdfium.PdfDocument(as_pdf(blocks, size=14, kind=Report))
    turn = pdfium.PdfMatrix().rotate(degrees, ccw=True)
    for page in document:
        for each in [*page.get_objects()]:
            each.transform(turn)
        page.set_mediabox(*turn.on_rect(*page.get_mediabox()))
        page.set_rotation(degrees)
        page.gen_content()
    document.save(file)
    told = f"{2 * len(document)} lines that recur as headers or footers"
    assert read(file.getvalue(), "a.pdf") == (" ".join(blocks), [told])


def test_a_superscript_in_a_pdf_is_no_digit_of_its_number():
    pdf = pdf_of([])
    pdf.write_html("<p>Of 10<sup>12</sup> cells in H<sub>2</sub>O, 500<sup>1</sup> live.</p>")
    assert read(bytes(pdf.output()), "a.pdf")[0] == "Of 10^12 cells in H2O, 500^1 live."


def test_a_pdf_tells_of_outlines_stamped_scans_and_typed_notes():
    pdf = pdf_of(["Notice:"])
    pdf.free_text_annotation("Three months", x=60, y=12, w=40, h=8)
    pdf.add_page()
    pdf.rect(10, 20, 3, 4, "F")
    pdf.add_page()
    pdf.image(Image.new("L", (8, 8)), 0, 0, 210, 297)
    pdf.text(150, 290, "Received")
    assert read(bytes(pdf.output()), "a.pdf") == (
        "Notice: Received",
        ["pages with only pictures (2, 3)", "form fields and typed notes (page 1)"],
    )
