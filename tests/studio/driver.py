"""A page object that operates the studio through the browser."""

import json

from PIL import Image

from tests.helpers import encode_image


def serve_studio(source, output_directory, port=0):
    from ufc_jax.studio.server import run_server

    return run_server(str(source), output_directory, "127.0.0.1", port)


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


class StudioPage:
    def __init__(self, page, url, output_directory):
        self.page, self.output_directory = page, output_directory
        page.goto(url)
        expect(page.locator("#generate")).to_be_enabled()

    def click_button(self, name, parent="body"):
        self.page.locator(parent).get_by_role("button", name=name, exact=True).click()

    def click_without_delay(self, *selectors):
        elements = [self.page.locator(x).element_handle() for x in selectors]
        self.page.evaluate("elements => elements.forEach(x => x.click())", elements)

    def wait_for_results(self, action):
        """Runs `action`, and returns the saved images of the request that it sends."""
        with self.page.expect_response("**/generate") as response:
            action()
        body = response.value.json()
        assert "results" in body, body
        expect(self.page.locator("#summary")).to_contain_text(body["results"][0]["name"])
        return [Image.open(self.output_directory / result["name"]) for result in body["results"]]

    def generate(self, text=None):
        if text is not None:
            self.page.get_by_label("Prompt", exact=True).fill(text)
        return self.wait_for_results(self.page.locator("#generate").click)

    def read_control(self, result, name):
        """Returns a control's value from the metadata of `result`, with its images opened."""

        def open_input(value):
            is_image = isinstance(value, str) and value.endswith(".png")
            return Image.open(self.output_directory / "inputs" / value) if is_image else value

        value = json.loads(result.text["settings"]).get(name)
        if name == "references" and value:
            return [
                (open_input(x[0]), x[1]) if isinstance(x, list) else open_input(x) for x in value
            ]
        return open_input(value)

    def upload_file(self, panel, content, name="image.png"):
        content = content if isinstance(content, bytes) else encode_image(content)
        file = {"name": name, "mimeType": "image/png", "buffer": content}
        self.page.locator(f"{panel} input[type=file]").set_input_files(file)

    def locate_point(self, selector, x, y):
        """Converts fractions of an element's size to page coordinates."""
        expect(element := self.page.locator(selector)).to_be_visible()
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def drag_mouse(self, selector, *points):
        (first, *others), mouse = [self.locate_point(selector, *x) for x in points], self.page.mouse
        mouse.move(*first)
        mouse.down()
        for point in others:
            mouse.move(*point, steps=3)
        mouse.up()

    def get_canvas_color(self, selector, x, y):
        script = """(canvas, [x, y]) => Array.from(
            canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data
        )"""
        return tuple(self.page.locator(selector).evaluate(script, [x, y])[:3])

    def assert_message(self, text):
        expect(self.page.locator("#messages")).to_contain_text(text)

    @property
    def command(self):
        return self.page.locator("#command").text_content()
