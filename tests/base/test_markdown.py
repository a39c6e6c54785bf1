from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from xtrain_dagster.base.markdown import code_block, escape

MARKUP = st.text("<>[]()!*_`#|\\&;:/a1. \n", min_size=1).filter(str.strip)


@given(MARKUP)
def test_escaped_text_renders_as_that_text_alone(text):
    (paragraph,) = [token for token in MarkdownIt().parse(escape(text)) if token.type == "inline"]
    assert [(c.type, c.content) for c in paragraph.children] == [("text", " ".join(text.split()))]


@given(MARKUP)
def test_nothing_ends_a_code_block_early(text):
    (block,) = MarkdownIt().parse(code_block(text))
    assert (block.type, block.content) == ("fence", text + "\n")
