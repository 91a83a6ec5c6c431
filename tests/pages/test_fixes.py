from numstab_core.ui.state.tab import Slot
from tests.pages.driving import (
    EXAMPLE,
    fill,
    go_to,
    opened,
    press,
    reloaded,
    tab_of,
    text_of,
    tiny_gpt2,
    upload,
    visit,
    weights,
)


def plan_of(app):
    return tab_of(app).answer(Slot.PLAN).plan


def test_the_example_is_fixed_and_its_plan_opens_again_as_text():
    app = press(visit("Fix"), "Find a fix")
    plan = plan_of(app)
    assert plan.met
    assert app.code[0].value == plan.code.strip()
    assert press(app, "cast fp16").code[0].value.count("return model.to(DTYPE)") == 1
    assert "This fix fails the budget" in app.header[0].value
    assert "failing_fix.py" in [button.proto.label for button in app.get("download_button")]
    app = upload(visit("Fix"), "plan_file", {"plan.json": plan.to_json().encode()})
    assert "was not verified here" in reloaded(app, "Fix").warning[0].value


def test_the_whole_form_is_sent_whatever_the_subject(tmp_path):
    tiny_gpt2(tmp_path)
    for source in (tmp_path, EXAMPLE, ""):
        app = fill(visit("Fix", source=source), fix__format="bf16", fix__min_sqnr_db=45.0, fix__text="abc\nde\nfgh\nij")
        plan = plan_of(press(app, "Find a fix"))
        assert (plan.format, plan.min_sqnr_db) == ("bf16", 45)
        assert "Searched on 2 batches" in plan.evidence
        assert "Text: `abc` `de` `fgh` `ij`" in text_of(app)
        assert not app.warning
    assert fill(app, fix__format="fp16").warning[0].value.startswith("Out of date")


def test_a_plan_outlasts_a_reload_and_a_failure_and_stays_with_its_model():
    app = press(fill(visit("Fix", source=EXAMPLE), fix__max_kl=0.002), "Find a fix")
    heading = app.header[0].value
    assert heading.startswith("Example transformer: ")
    app = go_to(reloaded(go_to(app, "Stability"), "Stability"), "Fix")
    assert (app.header[0].value, app.number_input(key="fix:max_kl").value) == (heading, 0.002)
    app = press(fill(app, fix__max_kl=0.0), "Find a fix")
    assert ("must be a number above 0" in app.error[0].value, app.header[0].value) == (True, heading)
    app = go_to(upload(go_to(app, "Training"), "open", {"other.safetensors": weights(1)}), "Fix")
    assert app.header[0].value == "Fix"
    assert fill(app, switch=next(iter(tab_of(app).opened))).header[0].value == heading


def test_a_fix_starts_from_the_text_and_the_upload_that_were_run(tmp_path):
    app = upload(fill(visit("Model_run"), run__kind="Upload", run__text="one\ntwo"), "run:files", tiny_gpt2(tmp_path))
    app = press(go_to(press(app, "Run"), "Fix"), "Find a fix")
    assert "Searched on 17 batches" in text_of(app)
    assert "your text, then built-in ones" in text_of(app)


def test_another_model_s_plan_does_not_displace_that_of_what_is_open(tmp_path):
    tiny_gpt2(tmp_path / "other")
    app = press(visit("Fix", source=EXAMPLE), "Find a fix")
    first = tab_of(app).answer().token
    app = press(fill(app, fix__kind="Id or folder", fix__place=str(tmp_path / "other")), "Find a fix")
    assert app.header[0].value.startswith("other: ")
    app = go_to(upload(go_to(app, "Training"), "open", {"w.safetensors": weights(1)}), "Fix")
    assert fill(app, switch=first).header[0].value.startswith("Example transformer: ")


def test_while_a_link_s_model_is_being_opened_the_form_is_already_about_it(tmp_path, stall):
    stall("answer")
    assert opened("Fix", source=f"run:{tmp_path}").run().text_input(key="fix:place").value == str(tmp_path)
