import pytest
from markdown_it import MarkdownIt

from numstab_core.ui.markdown import code, plain

NAMES = [
    "m.__init__.w",
    "![x](y.png)",
    "a`b``c",
    "<b>x</b>",
    "*a* _b_",
    "$x$",
    ":red[x]",
    "# x",
    "www.example",
    "a\\_b",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("protect", [plain, code])
def test_markdown_shows_a_name_as_typed(name, protect):
    _, inline, _ = MarkdownIt().parse(protect(name))
    assert {token.type for token in inline.children} <= {"text", "code_inline"}
    assert "".join(token.content for token in inline.children) == name


def test_an_ordinary_message_is_left_alone():
    message = "model-00001.safetensors is empty (0 bytes), 3.5% of 1,024. Run `git lfs pull`."
    assert plain(message) == message
