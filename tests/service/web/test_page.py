"""The web page, in Chromium."""

import io
import re
import zipfile
from urllib.parse import quote

import cv2
import numpy as np
import pytest
from disc_belt import FRAME_HEIGHT, FRAME_WIDTH
from service_helpers import SPECIAL_NAME, SPECIAL_NAME_QUERY, require_program, run_service_thread, wait_until


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, an external request, or markup injected by a camera name."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    script_errors = []
    request_urls = []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: request_urls.append(request.url))
    yield page
    assert script_errors == []
    assert [url for url in request_urls if not re.match(r"(blob:)?http://127\.0\.0\.1:", url)] == []
    assert page.evaluate("window.injected") is None
    page.close()


@pytest.fixture
def belt_page(api, page):
    """The view of the working camera, opened from the overview."""
    page.goto(api.url)
    page.locator("#belts a", has_text=SPECIAL_NAME).click()
    page.locator("#target span", has_text="60 mm").wait_for()
    return page


@pytest.fixture
def unscaled_api(disc_video, tmp_path):
    """A client of a service whose camera, "a", has no scale."""
    with run_service_thread(tmp_path, cameras=[{"name": "a", "source": disc_video, "window_seconds": 10}]) as api:
        api.wait_for_lumps()
        yield api


def open_setup_dialog(page, api, camera_name):
    page.goto(f"{api.url}/#belt={quote(camera_name, safe='')}")
    page.click("#open-setup")
    page.locator("#editor-image").wait_for()


def click_frame_point(page, x, y):
    display_scale = page.locator("#editor").bounding_box()["width"] / FRAME_WIDTH
    page.click("#editor", position={"x": x * display_scale, "y": y * display_scale})


def test_overview_shows_previews_and_states(api, page):
    page.goto(api.url)
    page.locator("#belts a", has_text=SPECIAL_NAME).locator("img").wait_for()
    assert "Camera lost" in page.locator("#belts a", has_text="offline").inner_text()


def test_alarm_is_acknowledged_from_the_overview(api, page):
    page.goto(api.url)
    page.locator("#open-alarms li", has_text="does not answer").get_by_role("button", name="Acknowledge").click()
    wait_until(lambda: api.get_json("/api/alarms?camera=offline")[0]["acknowledged"], "the acknowledgement")


def test_belt_view_shows_its_name_and_charts(belt_page):
    assert belt_page.inner_text("h1") == SPECIAL_NAME
    assert belt_page.locator("canvas").count() == 5


def test_selecting_a_duration_requests_its_trend(belt_page):
    with belt_page.expect_response(re.compile("api/trend")) as response_info:
        belt_page.get_by_role("button", name="Month").click()
    assert response_info.value.ok


def test_belt_view_fits_a_phone_screen(belt_page):
    belt_page.set_viewport_size({"width": 360, "height": 700})
    wait_until(lambda: belt_page.evaluate("document.documentElement.scrollWidth") == 360, "scrollWidth == 360")


def test_report_is_downloaded(belt_page):
    with belt_page.expect_download() as download_info:
        belt_page.click("#report[href]")
    assert "Belt report" in download_info.value.path().read_text()


def test_setup_dialog_saves_frames(api, page):
    open_setup_dialog(page, api, SPECIAL_NAME)
    page.click("#save-frames")
    wait_until(lambda: api.get_json(f"/api/setup?{SPECIAL_NAME_QUERY}")["saved_frames"], "a saved frame")
    archive = zipfile.ZipFile(io.BytesIO(api.request(f"/api/frames.zip?{SPECIAL_NAME_QUERY}").content))
    jpeg = archive.read(archive.namelist()[0])
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).shape == (FRAME_HEIGHT, FRAME_WIDTH, 3)


def test_setup_dialog_sets_the_roi_polygon_and_the_scale(unscaled_api, page):
    values = unscaled_api.get_camera()
    assert values["d50_mm"] is None
    assert "no scale" in values["message"]

    open_setup_dialog(page, unscaled_api, "a")
    page.click("#draw-outline")
    for x, y in ((2, 2), (155, 2), (155, 238), (2, 238)):
        click_frame_point(page, x, y)
    page.click("#draw-scale")
    click_frame_point(page, 50, 100)
    click_frame_point(page, 250, 100)
    page.fill("#length", "400")  # 2 mm per pixel
    page.click("#save-setup")

    values = unscaled_api.wait_for_camera(lambda values: values["d50_mm"] and values["speed_m_s"], "size and speed")
    assert 60 < values["d50_mm"] < 92
    assert values["speed_m_s"] == pytest.approx(0.48, rel=0.05)
    assert unscaled_api.get_json("/api/setup?camera=a")["outline"][2] == pytest.approx([155, 238], abs=1)


def test_banner_appears_when_the_service_stops(disc_video, page, tmp_path):
    with run_service_thread(tmp_path, cameras=[{"name": "a", "source": disc_video}]) as api:
        page.goto(api.url)
        page.locator("#belts a").wait_for()
        assert page.is_hidden("#offline")
    page.get_by_text("The connection to the service is lost").wait_for()
