"""The pages, in Chromium; the batch's table; and the result's schema."""

import csv
import io
import json
import shutil
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from urllib.request import urlopen

import jsonschema
import numpy as np
import pytest
from PIL import Image

from cattctl import Request, Result, write_index
from cattctl.engine.slides import open_slide
from tests.helpers import assert_fits_the_schema, cattctl, glass, reseal, tissue, write_slide
from tests.images import frame

SCRIPT = "<script>alert(1)<\\script><img src=x onerror=alert(2)>\"'&#?%41"
CLASS, FORMULA = "</title></script><script>alert(3)</script>", "=cmd|' calc'!A1"


@pytest.fixture
def page(browser):
    """The test fails if the page complains, opens an alert, or fetches anything."""
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 900}) as context:
        page, faults = context.new_page(), []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda x: x.is_navigation_request() or x.url.startswith("data:") or faults.append(x.url))
        yield page
    assert not faults


@pytest.fixture(scope="module")
def batch(tmp_path_factory, bundle, slide):
    def rename(manifest):
        return replace(manifest, name=CLASS, note=CLASS, decision=replace(manifest.decision, classes=(FORMULA, CLASS)))

    folder = tmp_path_factory.mktemp("batch")
    for name in ("a good one", SCRIPT, FORMULA, "index.html"):
        shutil.copy(slide, folder / f"{name}.svs")
    write_slide(folder / "z glass.svs", glass(300, 300))
    write_slide(folder / "y small.svs", tissue(400, 400), mpp=0.25)
    cattctl("infer", folder, "-m", reseal(bundle, folder / "m.catt", rename), "-o", folder / "out", status=1)
    return folder / "out"


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def test_the_index_puts_first_what_needs_a_look_and_links_every_report(page, batch):
    page.goto((batch / "index.html").as_uri())
    names = page.locator("td:first-child").all_inner_texts()
    assert names[:2] == ["z glass", "y small"] and len(names) == 6
    addresses = page.locator("td a").evaluate_all("links => links.map((link) => link.href)")
    for name, address in zip(names, addresses, strict=True):
        page.goto(address)
        assert page.url.endswith("/report.html")
        assert page.title() == page.inner_text("h1") == name
        assert all(reason["message"] in page.inner_text("#reasons") for reason in result_of(batch / name)["reasons"])


def test_names_stay_text_even_without_the_page_s_policy(browser, batch):
    name = SCRIPT.replace("\\", "_")
    with browser.new_context(bypass_csp=True) as context:
        for path, scripts in ((batch / "index.html", 0), (batch / name / "report.html", 1)):
            (page := context.new_page()).goto(path.as_uri())
            assert (page.locator("script").count(), page.locator("[onerror]").count()) == (scripts, 0)
            assert name in page.inner_text("body") and CLASS in page.inner_text("body")


def test_the_heatmap_fades_zooms_and_moves(page, batch):
    def shown():
        return np.asarray(Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB"), int)

    def box():
        return list(map(float, page.get_attribute("#map", "viewBox").split()))

    page.goto((batch / "a good one/report.html").as_uri())
    whole, ruler = box(), page.inner_text("#ruler")
    reds = [page.fill("#opacity", x) or (np.abs(shown() - (225, 25, 10)).max(2) < 12).sum() for x in ("0", "1")]
    assert reds[0] == 0 < reds[1]
    page.click("#in")
    assert box() == [128, 128, 256, 256] and page.inner_text("#ruler") != ruler
    page.locator("#map").drag_to(page.locator("#map"), target_position={"x": 5, "y": 5})
    assert box()[:2] > [128, 128]
    page.hover("#map")
    page.mouse.wheel(0, -100)
    page.wait_for_selector('#map:not([viewBox$=" 256"])')
    page.click("#fit")
    assert box() == whole


def test_a_top_tile_is_the_slide_s_own_pixels_at_full_resolution(page, batch):
    page.goto((batch / "y small/report.html").as_uri())
    tile = result_of(batch / "y small")["top_tiles"][2]
    page.locator(".tiles button").nth(2).click()
    assert page.is_visible("dialog") and float(page.get_attribute(".mark.chosen", "x")) == tile["x"]
    shown = np.asarray(Image.open(urlopen(page.get_attribute("dialog img", "src"))), int)
    with open_slide(batch.parent / "y small.svs") as slide:
        (stored,) = slide.tile_reader(0, 128, 128)(np.array([[tile["x"], tile["y"]]]))
    assert np.abs(shown - stored).mean() < 4 < np.abs(shown - np.roll(stored, 1, 0)).mean()


def test_a_phone_needs_no_sideways_scrolling(page, batch):
    page.set_viewport_size({"width": 380, "height": 700})
    for path in ("index.html", "a good one/report.html"):
        page.goto((batch / path).as_uri())
        assert page.locator("html").evaluate("page => page.scrollWidth") <= 380


def test_the_table_matches_the_results_and_holds_no_formula(batch):
    with (batch / "results.csv").open() as file:
        rows = {row["slide"]: row for row in csv.DictReader(file)}
    assert len(rows) == 6 and f"'{FORMULA}" in rows and "index.html (2)" in rows
    assert float(rows["a good one"][f"p_{CLASS}"]) == result_of(batch / "a good one")["probabilities"][CLASS]
    assert [rows["z glass"][name] for name in ("status", "reasons", f"p_{CLASS}")] == ["rejected", "no_tissue", ""]


def test_the_index_follows_a_later_run_and_lists_what_could_not_be_saved(batch, bundle, slide, tmp_path):
    out = shutil.copytree(batch, tmp_path / "out")
    cattctl("infer", slide, "-m", bundle, "-o", out)
    assert "case 7.1,ok,tumour" in (out / "results.csv").read_text()
    write_index(out, [replace(Result.from_dict(result_of(out / "z glass")), slide="lost", status="error")])
    assert (out / "results.csv").read_text().splitlines()[1].startswith("lost,error")


def test_the_index_never_gives_a_prediction_that_has_been_replaced(batch, engine, slide, tmp_path):
    out = shutil.copytree(batch, tmp_path / "out")
    shutil.copytree(out / "a good one", out / "a copy")
    write_index(out, [replace(Result.from_dict(result_of(out / "y small")), status="error")])
    assert all(row in (out / "results.csv").read_text() for row in ("y small,error", "a copy,ok", "a good one,ok"))
    replacing = Request(slide, name="y small", replaces=Result.from_dict(result_of(out / "y small")))
    engine.infer(replacing, output=out)
    assert not (out / "results.csv").exists() and not (out / "index.html").exists()
    (out / "index.html").write_text("Someone else's")
    engine.infer(replacing, output=out)
    assert (out / "index.html").exists()


def test_a_batch_refuses_a_region_that_two_slides_would_share(bundle, slide, tmp_path):
    (tmp_path / "lung").mkdir()
    one, other = (shutil.copy(slide, folder) for folder in (tmp_path, tmp_path / "lung"))
    assert "Several slides" in cattctl("infer", one, other, "-m", bundle, "--roi", tmp_path, status=2).stderr


def test_results_of_every_release_fit_the_schema_and_read_back():
    folder = Path(__file__).parents[2] / "stored"
    paths = [*folder.glob("**/result.json"), *folder.glob("bundle-*/*.json")]
    assert paths
    for path in paths:
        assert_fits_the_schema(stored := json.loads(path.read_text()))
        read = Result.from_dict(stored).to_dict()
        for name, value in stored.items():
            assert read[name].items() >= value.items() if isinstance(value, dict) else read[name] == value


def test_the_schema_names_every_field_and_refuses_a_score_with_a_rejection(batch):
    schema, result = json.loads((files("cattctl") / "result.schema.json").read_text()), result_of(batch / "y small")
    assert schema["properties"].keys() == result.keys()
    assert all(schema["properties"][x]["properties"].keys() == result[x].keys() for x in ("quality", "runtime"))
    for wrong in ({"status": "rejected"}, {"status": "ok"}, {"probabilities": {"a": 2}}):
        with pytest.raises(jsonschema.ValidationError):
            assert_fits_the_schema(result | wrong)


def test_each_image_gets_a_report_with_its_thresholds_and_maps(page, image_bundle, tmp_path):
    def rename(manifest):
        return replace(manifest, decision=replace(manifest.decision, classes=(CLASS, "green", "blue")))

    red = frame(np.random.default_rng(5), ["red"])
    red.save(tmp_path / "good.png")
    red.point(lambda level: level // 6).save(tmp_path / "dim.png")
    (tmp_path / "empty.png").touch()
    out = tmp_path / "out"
    model = reseal(image_bundle, tmp_path / "m.catt", rename)
    assert "dim: cannot be judged, review" in cattctl("infer", tmp_path, "-m", model, "-o", out, status=1).stdout

    page.goto((out / "index.html").as_uri())
    assert page.locator("td:nth-child(3)").all_inner_texts()[1:] == ["cannot be judged", CLASS]
    page.get_by_role("link", name="good").click()
    result = result_of(out / "good")
    assert page.inner_text("#prediction") == CLASS
    for row, threshold in zip(page.locator(".row").all_inner_texts(), result["thresholds"].values(), strict=True):
        assert f"(threshold {100 * threshold:.3g}%)" in row
    assert page.locator("figure:visible").all_inner_texts() == [f"{CLASS}: present"]
    assert page.locator("img").evaluate_all("all => all.map((each) => each.naturalWidth)") == [400] * 4
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.locator("html").evaluate("page => page.scrollWidth") <= 380

    page.goto((out / "dim/report.html").as_uri())
    assert "too dark" in page.inner_text("#reasons")
    assert "absent" not in page.inner_text("body")
    page.goto((out / "empty/report.html").as_uri())
    assert "unreadable" in page.inner_text("#reasons")
    with (out / "results.csv").open() as table:
        assert float(list(csv.DictReader(table))[-1]["uncertainty_green"]) == result["uncertainty"]["green"]
