// The panel of any other image control: a file chooser and, for the "sketch" widget, a pen.

import { createImageChooser } from "./api.js";
import {
  createButton,
  createElement,
  createLabel,
  createPanel,
  createRow,
  createSlider,
  onDrag,
} from "./dom.js";
import {
  UndoableState,
  createScaledCanvas,
  drawStrokes,
  encodeCanvas,
  fillCanvas,
} from "./drawing.js";

const SKETCH_SIZE = 512; // pixels along the longest side

export class SketchEditor {
  constructor({ name, help, widget_type }, defaultSize) {
    const isDrawable = widget_type === "sketch";
    Object.assign(this, { name, defaultSize, isDrawable, canvas: createElement("canvas") });
    this.state = new UndoableState({ image: null, strokes: [] }, () => this.#render());
    const penWidth = createSlider({ min: 0.005, max: 0.04, step: 0.005, value: 0.015 });
    if (isDrawable) {
      const handlers = this.state.createBrushHandlers(() => penWidth.valueAsNumber);
      onDrag(this.canvas, this.canvas, handlers);
    }
    const hint = isDrawable ? "Draw an outline for the result to line up with." : help;
    this.element = createPanel(`panel-${name}`, isDrawable ? "A sketch" : name);
    this.element.append(
      createElement("small", {}, hint),
      createElement("div", { className: "sketch" }, this.canvas),
      createRow(
        isDrawable && createLabel("Pen", penWidth),
        this.state.undoButton,
        createButton("Clear", () => this.#setImage(null)),
        createImageChooser("button", "Open a file", (image) => this.#setImage(image), this.element),
      ),
    );
    this.#render();
  }

  // While the mask editor has an image, the sketch takes its shape and shows it faintly.
  alignWith(maskEditor) {
    this.maskEditor = maskEditor.outputSize && maskEditor;
    this.#render();
  }

  #setImage(image) {
    this.state.commit({ image, strokes: [] });
  }

  #drawSketch() {
    const { image, strokes } = this.state.current;
    const size = image ?? this.maskEditor?.outputSize ?? this.defaultSize;
    const canvas = createScaledCanvas(size, SKETCH_SIZE);
    const context = canvas.getContext("2d");
    fillCanvas(canvas, "white");
    if (image) context.drawImage(image.bitmap, 0, 0, canvas.width, canvas.height);
    const isDark = image && context.getImageData(0, 0, 1, 1).data[1] < 128;
    drawStrokes(canvas, strokes, isDark ? "white" : "black");
    return canvas;
  }

  #render() {
    const sketch = this.#drawSketch();
    Object.assign(this.canvas, { width: sketch.width, height: sketch.height });
    this.canvas.hidden = !(this.isDrawable || this.state.current.image);
    const context = this.canvas.getContext("2d");
    context.drawImage(sketch, 0, 0);
    if (!this.maskEditor || this.state.current.image) return;
    const { image, margins } = this.maskEditor.state.current;
    const scale = sketch.width / this.maskEditor.outputSize.width;
    const rect = [margins[0], margins[1], image.width, image.height].map((x) => x * scale);
    Object.assign(context, { globalAlpha: 0.25, globalCompositeOperation: "multiply" });
    context.drawImage(image.bitmap, ...rect);
  }

  readValues(attachFile) {
    const { image, strokes } = this.state.current;
    const blob = strokes.length ? encodeCanvas(this.#drawSketch()) : image?.blob;
    return { [this.name]: blob && attachFile(blob) };
  }

  async restoreValues(values, fetchInput) {
    this.#setImage(await fetchInput(values[this.name]));
  }
}
