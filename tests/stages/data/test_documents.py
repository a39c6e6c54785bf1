import gzip
import io
import textwrap
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from docx import Document
from PIL import Image

from tests.stages.data.documents import Report, as_pdf, as_word, paragraphs, passages, pdf_of
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.readers.documents import markup, word
from xtrain_dagster.stages.data.readers.documents.file import read_passages
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints, Passage
from xtrain_dagster.stages.data.sources import local
from xtrain_dagster.stages.data.values import BadFileError

BLOCKS = ["The harbour's year", *paragraphs(24)]
TEXT = "\n\n".join(BLOCKS)
FORMS = {
    "a.md": lambda: f"---\nauthor: me\n---\n# {TEXT}",
    "a.HTML": lambda: f"<title>Site</title><h1>{BLOCKS[0]}</h1><p>" + "<p>".join(BLOCKS[1:]),
    "a.docx": lambda: as_word(BLOCKS),
    "a.pdf": lambda: as_pdf(BLOCKS),
    "narrow.PDF": lambda: as_pdf(BLOCKS, size=15, page=(140, 200)),
    "headers.pdf": lambda: as_pdf(BLOCKS, size=14, kind=Report),
    "hyphens.pdf": lambda: as_pdf(textwrap.wrap(TEXT, 33)),
    "pdf-without-a-suffix": lambda: as_pdf(BLOCKS),
    "wrapped.txt": lambda: "\r\n".join(textwrap.wrap(TEXT, 41)).encode("utf-16"),
    "coloured.md": lambda: f"\x1b[32m{TEXT}\x1b[0m\0",
    "decomposed.txt": lambda: unicodedata.normalize("NFD", TEXT),
    "typeset.txt": lambda: TEXT.replace("fi", "ﬁ").replace(" of", "\xa0of").replace("rr", "r\xadr"),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_text_gives_the_same_passages_in_every_form(name):
    found = passages(FORMS[name](), name)
    assert " ".join(found) == " ".join(BLOCKS)
    assert found == passages(TEXT, "a.txt")


def test_passages_are_whole_sentences_of_the_usual_length():
    found = passages("\n\n".join(paragraphs(200)), "a.txt")
    assert all(90 <= len(each.split()) <= 200 for each in found)
    assert all(each[-2].isdigit() and each.endswith(".") for each in found)


def test_an_edit_changes_only_the_passages_near_it():
    blocks = paragraphs(150)
    before = set(passages("\n\n".join(blocks), "a.txt"))
    assert len(before) > 60
    for at in range(0, 150, 10):
        edited = [*blocks[:at], *paragraphs(1, seed=at + 1), *blocks[at:]]
        assert len(before - set(passages("\n\n".join(edited), "a.txt"))) <= 4


@pytest.mark.parametrize("text", ["word " * 3000, "x" * 30_000, "港口在春天修好了" * 400])
def test_a_huge_sentence_is_split_and_none_of_it_is_lost(text):
    found = passages(text, "a.txt")
    assert len(found) > 3
    assert "".join(found).replace(" ", "") == text.replace(" ", "")


def test_chinese_is_cut_at_its_sentences_wherever_its_lines_break():
    text = "".join(
        f"港口在{year}年修好了，船队运来了{year % 97}桶焦油。" for year in range(1700, 1780)
    )
    found = passages(text, "a.txt")
    assert len(found) > 5
    assert all(each.endswith("。") for each in found)
    wrapped = text.replace("修", "\n修").replace("运来了", "运来了\n").replace("。", "。\n")
    assert passages(wrapped, "a.txt") == found


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ("The Anglo-\nDanes came", "The Anglo-Danes came"),
        ("a well-\nknown pilot", "a well-known pilot"),
        ("the popula-\ntion of the har-\nbour", "the population of the harbour"),
        (
            "a har-\nbour, a harbour, a one-\noff, a one-off",
            "a harbour, a harbour, a one-off, a one-off",
        ),
        ("twenty-\nfive of the left-\nwing", "twenty-five of the left-wing"),
        ("a well-\nknown exam-\nple", "a well-known example"),
        ("both pre-\nand post-war", "both pre- and post-war"),
        ("in 1914-\n18, up and/\nor down", "in 1914-18, up and/or down"),
        ("It fell -\nand then\n- slowly - rose", "It fell - and then - slowly - rose"),
        ("Bring:\n- rope\n- tar", "Bring: rope tar"),
    ],
)
def test_words_are_whole_across_the_lines_of_a_pdf_and_of_a_text(lines, text):
    assert passages(as_pdf([lines]), "a.pdf") == passages(lines, "a.txt") == [text]


def test_a_line_may_break_at_either_side_of_a_dash():
    assert passages("Norse–\nGaels came\n—late—\nhome", "a.txt") == ["Norse–Gaels came—late—home"]


def test_a_word_that_is_drawn_in_pieces_stays_one_word():
    pdf = pdf_of([])
    for text, size, rise in (("Of", 11, 0), (" 9 km", 11, 0), ("2", 7, 1.2), (" in all", 11, 0)):
        pdf.set_font_size(size)
        pdf.text(pdf.x, 100 - rise, text)
        pdf.x += pdf.get_string_width(text)
    pdf.text(pdf.x + 2, 100, "told")
    assert passages(bytes(pdf.output()), "a.pdf") == ["Of 9 km^2 in all told"]


def test_lines_of_a_pdf_that_differ_in_a_figure_are_no_running_header():
    rows = [f"Berth {number} is free." for number in range(200)]
    assert " ".join(passages(as_pdf(rows), "a.pdf")) == " ".join(rows)


def test_a_chapters_header_goes_and_a_sentence_that_counts_the_pages_stays():
    pdf, rows = pdf_of([]), [f"Berth {number} is free." for number in range(1, 13)]
    for number, row in enumerate(rows, 1):
        pdf.text(10, 10, f"{'Tides' if number < 4 else 'Berths'} | {number}")
        pdf.text(10, 20, row)
        pdf.add_page()
    assert passages(bytes(pdf.output()), "a.pdf") == [" ".join(rows)]


def test_only_a_pages_own_text_is_read():
    page = """<!doctype html><head><title>Site</title><style>p {}</style><script>go()</script>
    <body><header>Logo</header><nav>Home</nav><div role="navigation">Menu</div><!-- note -->
    <h1>Tides<a href="#tides">¶</a></h1><p hidden>old<p style="display: none">older</p></p>
    <p>The <b>h</b>igh tide &amp; the<br>low.</p><img src="x.png" alt="picture">
    <table><tr><td>May</td><td>4</td></tr><tr><td>June</td><td>5</td></tr></table>
    <ol start="3"><li>moor<ul><li>fore</li></ul></li><li>pay</li></ol><footer>© Us</footer>"""
    assert passages(page, "a.html") == [
        "Tides The high tide & the low. May 4 June 5 3. moor fore 4. pay"
    ]


def test_tags_that_are_never_closed_may_nest_deeply():
    assert passages("<a>" * 2000 + "Tides", "a.html") == ["Tides"]


def test_markdown_and_word_keep_the_words_of_lists_and_tables_apart():
    markdown = (
        "# Tides\n\n<!-- note -->\n\nSee **the** [chart](chart.md) ![](x.png)\n\n* fore\n* aft\n\n"
        "1. moor\n1. pay\n\n| May | 4 |\n|---|---|\n| June | 5 |\n"
    )
    document, file = Document(), io.BytesIO()
    document.add_heading("Tides")
    document.add_paragraph("See the chart")
    for text, style in (
        ("fore", "Bullet"),
        ("aft", "Bullet"),
        ("moor", "Number"),
        ("pay", "Number"),
    ):
        document.add_paragraph(text, f"List {style}")
    cells = [cell for row in document.add_table(2, 2).rows for cell in row.cells]
    for cell, text in zip(cells, ("May", "4", "June", "5"), strict=True):
        cell.text = text
    document.save(file)
    plain = "Tides\n=====\nSee the chart\n• fore\n• aft\n1. moor\n2. pay\nMay\t4\nJune\t5"
    expected = ["Tides See the chart fore aft 1. moor 2. pay May 4 June 5"]
    assert passages(markdown, "a.md") == passages(plain, "a.txt") == expected
    assert passages(file.getvalue(), "a.docx") == expected


def test_a_first_line_is_a_title_only_if_it_looks_like_one():
    titles = [
        read_passages(io.BytesIO(text), "a.md")[0].title
        for text in (b"# Tides\nThey turn.", b"They turn.", b"The tides of the\nharbour turn.")
    ]
    assert titles == ["Tides", None, None]


def encrypted():
    pdf = pdf_of(["Secret."])
    pdf.set_encryption(owner_password="owner", user_password="user")
    return bytes(pdf.output())


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", encrypted, "encrypted"),
        ("a.pdf", lambda: as_pdf(BLOCKS)[:900], "damaged"),
        ("a.pdf", lambda: b"<html>Sign in</html>", "damaged"),
        ("a.docx", lambda: as_word(BLOCKS)[:5000], "damaged"),
        ("a.docx", lambda: zipped("notes.txt", "no document"), "damaged"),
        ("a.docx", lambda: zipped("word/document.xml", " " * (2 << 20)), "may unpack to"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "old or encrypted"),
        ("a.rtf", lambda: b"{\\rtf1 Tides}", "Save it as .docx"),
        ("a.odt", lambda: zipped("content.xml", "<a/>"), "Save it as .docx"),
        ("a.txt", lambda: b"\x89PNG" + bytes(range(256)) + bytes(300), "not a text file"),
        ("a.txt", lambda: b"a " * (1 << 20), "Split it"),
        ("a.pdf", lambda: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_document_that_cannot_be_read_is_refused(name, content, cause, monkeypatch):
    monkeypatch.setattr(markup, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(word, "MOST_XML_BYTES", 1 << 20)
    with pytest.raises(BadFileError, match=cause):
        passages(content(), name)


def test_what_has_no_text_is_told():
    def scanned(blocks):
        pdf = pdf_of(blocks)
        pdf.add_page()
        pdf.image(Image.new("L", (8, 8)))
        return bytes(pdf.output())

    for name, content in (("a.pdf", scanned([])), ("a.docx", b""), ("a.md", "<!-- later -->")):
        assert passages(content, name, heard := []) == []
        assert heard == ["an empty or scanned document"]
    assert passages(scanned(["Tides."]), "a.pdf", heard := []) == ["Tides."]
    assert heard == ["pages with only pictures (2)"]


def test_threads_may_read_pdfs_at_once():
    content = as_pdf(BLOCKS)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(passages, [content] * 8, ["a.pdf"] * 8))
    assert found == [passages(TEXT, "a.txt")] * 8


def test_a_compressed_document_gives_passages_and_a_table_gives_rows():
    def records(content, name):
        return list(read_records(io.BytesIO(content), name, Hints(passages=True)))

    assert records(gzip.compress(b"It turns."), "a.md.gz") == [(1, Passage("It turns.", None))]
    table = records(b"question,answer\nWhen?,Noon\n", "faq.csv")
    assert table == [(2, {"question": "When?", "answer": "Noon"})]


def test_a_folder_lists_its_documents_and_tables_and_names_the_rest(bench):
    bench.data.mkdir(parents=True)
    others = ["a.doc", "b.rtf", "c.odt", "d.DOC"]
    for name in (*others, "logo.png"):
        (bench.data / name).write_text("x")
    invocation = bench.invocation()
    with pytest.raises(UsageError, match=r"has no document .* It holds a\.doc"):
        local.pin(invocation.recipe.data, "data.path", invocation, "documents")
    read = ["README.md", "blood test.PDF", "faq.csv", "tides.docx"]
    for name in (*read, "~$tides.docx"):
        (bench.data / name).write_text("x")
    listing = local.pin(invocation.recipe.data, "data.path", invocation, "documents")
    assert [each.name for each in listing.items] == read
    assert listing.notices == (
        f"data.path: not read until saved as .docx or PDF: {', '.join(others)}.",
        "data.path: not read, because they are no documents: logo.png.",
    )
