from pathlib import Path

from streamlit.testing.v1 import AppTest

APP = Path(__file__).parents[2] / "app.py"


def settled(app):
    """Runs the page, and again when its background job has ended."""
    app.run()
    while "job" in app.session_state:
        app.session_state["job"].thread.join()
        app.run()
    assert not app.exception
    return app


def visit(page=None, **address):
    app = AppTest.from_file(APP, default_timeout=120)
    if page:
        app.switch_page(f"pages/{page}.py")
    app.query_params.update({key: str(value) for key, value in address.items()})
    return settled(app)


def text_of(app):
    return "\n".join(element.value for kind in (app.header, app.markdown, app.caption, app.text) for element in kind)


def press(app, label):
    next(button for button in app.button if button.label == label).click()
    return settled(app)
