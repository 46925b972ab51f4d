// The "canvas" widget: an input image with its mask, edit strength and outpainting margins.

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

const VIEWPORT_SIZE = 640; // pixels
const VIEWPORT_FILL_RATIO = 0.78; // the remainder is room to drag an edge into
const MASK_SIZE = 1024; // pixels along the longest side; the server resizes it to the image
const SIDES = ["left", "top", "right", "bottom"];
const EDGE_MIDPOINTS = [
  [0, 0.5],
  [0.5, 0],
  [1, 0.5],
  [0.5, 1],
];
const BRUSH_COLORS = { repaint: "#e11d48", keep: "#16a34a" };
const UNEDITED_STATE = { strokes: [], mask: null, margins: [0, 0, 0, 0] };

// Returns a canvas that is opaque where the mask is white.
function convertMaskToAlpha({ bitmap }) {
  const canvas = createElement("canvas", { width: bitmap.width, height: bitmap.height });
  const context = canvas.getContext("2d");
  context.drawImage(bitmap, 0, 0);
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  for (let i = 0; i < pixels.data.length; i += 4) pixels.data[i + 3] = pixels.data[i];
  context.putImageData(pixels, 0, 0);
  return canvas;
}

export class MaskEditor {
  constructor(controlNames, onChange) {
    const render = () => this.#render();
    this.state = new UndoableState({ image: null, ...UNEDITED_STATE }, render);
    this.onChange = onChange;
    this.canvas = createElement("canvas", { width: VIEWPORT_SIZE, height: VIEWPORT_SIZE });
    const modeOptions = Object.keys(BRUSH_COLORS).map((mode) => new Option(mode));
    this.brushMode = createElement("select", { onchange: render }, ...modeOptions);
    const brushWidth = createSlider({ min: 0.04, max: 0.4, step: 0.01, value: 0.14 });
    this.strength = createSlider({ min: 0, max: 1, step: 0.01, value: 1, oninput: render });
    this.strengthLabel = createElement("span");
    const sides = controlNames.includes("extend") ? SIDES : [];
    this.edgeHandles = sides.map((_, index) => this.#createEdgeHandle(index));
    this.marginInputs = sides.map((_, index) => this.#createMarginInput(index));
    const hasMask = controlNames.includes("mask");
    if (hasMask) {
      const handlers = this.state.createBrushHandlers(
        () => brushWidth.valueAsNumber,
        (point) => this.#toImagePoint(point),
      );
      onDrag(this.canvas, this.canvas, handlers);
    }
    this.tools = createElement(
      "div",
      {},
      createElement("div", { className: "viewport" }, this.canvas, ...this.edgeHandles),
      hasMask &&
        createRow(createLabel("Paint what to", this.brushMode), createLabel("Brush", brushWidth)),
      controlNames.includes("strength") &&
        createRow(createLabel(this.strengthLabel, this.strength)),
      createRow(...sides.map((side, i) => createLabel(`Add ${side}`, this.marginInputs[i]))),
      createRow(
        this.state.undoButton,
        createButton("Remove the image", () => this.setImage(null)),
      ),
    );
    this.element = createPanel("mask-editor", "An image to change");
    this.dropZone = createImageChooser(
      "drop-zone",
      "Drop an image here, or choose one",
      (image) => this.setImage(image),
      this.element,
    );
    this.element.append(this.dropZone, this.tools);
    this.#render();
  }

  // The image's size with its margins, or null without an image.
  get outputSize() {
    const { image, margins } = this.state.current;
    const [left, top, right, bottom] = margins;
    return image && { width: left + image.width + right, height: top + image.height + bottom };
  }

  setImage(image, changes = {}) {
    // Undo returns to an earlier image, but never to an empty editor.
    const method = this.state.current.image ? "commit" : "amend";
    this.state[method]({ image, ...UNEDITED_STATE, ...changes });
    this.element.open = true;
  }

  #replaceMargin(index, pixels) {
    return this.state.current.margins.with(index, Math.max(Math.round(pixels) || 0, 0));
  }

  #createMarginInput(index) {
    const input = createElement("input", { type: "number", min: 0 });
    input.oninput = () =>
      this.state.commit({ margins: this.#replaceMargin(index, input.valueAsNumber) });
    return input;
  }

  #createEdgeHandle(index) {
    const className = `edge-handle ${SIDES[index]}`;
    const handle = createElement("div", { className, title: "Drag out to extend" });
    const [axis, direction] = [index % 2, index < 2 ? -1 : 1];
    let startPoint, startMargin;
    onDrag(handle, this.canvas, {
      start: (point) => {
        [startPoint, startMargin] = [point, this.state.current.margins[index]];
        this.isDragging = true;
        this.state.commit({});
      },
      move: (point) => {
        const offset = ((point[axis] - startPoint[axis]) * VIEWPORT_SIZE) / this.imageRect.scale;
        this.state.amend({ margins: this.#replaceMargin(index, startMargin + direction * offset) });
      },
      end: () => {
        this.isDragging = false;
        this.#render();
      },
    });
    return handle;
  }

  #toImagePoint([x, y]) {
    const { left, top, width, height } = this.imageRect;
    return [(x * VIEWPORT_SIZE - left) / width, (y * VIEWPORT_SIZE - top) / height];
  }

  // Returns the image's scale and position in the viewport.
  #computeImageRect() {
    const { image, margins } = this.state.current;
    const { width, height } = this.outputSize;
    const fillRatio = this.edgeHandles.length ? VIEWPORT_FILL_RATIO : 1;
    const scale = (VIEWPORT_SIZE * fillRatio) / Math.max(width, height);
    const left = (VIEWPORT_SIZE - scale * width) / 2 + scale * margins[0];
    const top = (VIEWPORT_SIZE - scale * height) / 2 + scale * margins[1];
    return { scale, left, top, width: scale * image.width, height: scale * image.height };
  }

  #drawMaskLayer(color, longestSide) {
    const { image, strokes, mask } = this.state.current;
    const layer = createScaledCanvas(image, longestSide);
    if (mask) layer.getContext("2d").drawImage(mask.alpha, 0, 0, layer.width, layer.height);
    drawStrokes(layer, strokes, color);
    fillCanvas(layer, color, "source-in");
    return layer;
  }

  #render() {
    const { image, margins } = this.state.current;
    this.dropZone.hidden = Boolean(image);
    this.tools.hidden = !image;
    this.onChange(this);
    if (!image) return;
    if (!this.isDragging) this.imageRect = this.#computeImageRect();
    const { scale, left, top, width, height } = this.imageRect;
    const [outputLeft, outputTop] = [left - scale * margins[0], top - scale * margins[1]];
    const outputWidth = scale * this.outputSize.width;
    const outputHeight = scale * this.outputSize.height;
    const context = this.canvas.getContext("2d");
    context.reset();
    context.fillStyle = `${BRUSH_COLORS.repaint}44`;
    context.fillRect(outputLeft, outputTop, outputWidth, outputHeight);
    context.drawImage(image.bitmap, left, top, width, height);
    context.globalAlpha = 0.45;
    const maskLayer = this.#drawMaskLayer(BRUSH_COLORS[this.brushMode.value], VIEWPORT_SIZE);
    context.drawImage(maskLayer, left, top, width, height);
    for (const [index, { style }] of this.edgeHandles.entries()) {
      const [[x, y], input] = [EDGE_MIDPOINTS[index], this.marginInputs[index]];
      style.left = `${(100 * (outputLeft + x * outputWidth)) / VIEWPORT_SIZE}%`;
      style.top = `${(100 * (outputTop + y * outputHeight)) / VIEWPORT_SIZE}%`;
      // Rewriting the focused input with an equal value would interrupt typing.
      if ((input.valueAsNumber || 0) !== margins[index] || document.activeElement !== input)
        input.value = margins[index];
    }
    this.strengthLabel.textContent = `Strength ${this.strength.value}: the fraction to regenerate`;
  }

  #encodeMask() {
    const { strokes, mask } = this.state.current;
    const isInverted = this.brushMode.value === "keep";
    if (!strokes.length && !(mask && isInverted)) return mask?.blob;
    const layer = this.#drawMaskLayer(isInverted ? "black" : "white", MASK_SIZE);
    fillCanvas(layer, isInverted ? "white" : "black", "destination-over");
    return encodeCanvas(layer);
  }

  readValues(attachFile) {
    const { image, margins } = this.state.current;
    if (!image) return {};
    const mask = this.#encodeMask();
    const values = {
      mask: mask && attachFile(mask),
      strength: this.strength.value < 1 ? this.strength.value : "",
      extend: margins.some(Boolean) ? String(margins) : "",
    };
    if (!Object.values(values).some(Boolean)) {
      const alternatives = this.edgeHandles.length ? ", lower the strength, drag an edge out" : "";
      throw new Error(`Paint what to ${this.brushMode.value}${alternatives}, or remove the image.`);
    }
    return { image: attachFile(image.blob), ...values };
  }

  async restoreValues({ strength = 1, extend = "0,0,0,0", ...values }, fetchInput) {
    const [image, mask] = [await fetchInput(values.image), await fetchInput(values.mask)];
    this.brushMode.value = "repaint";
    this.strength.value = strength;
    this.setImage(image, {
      margins: extend.split(",").map(Number),
      mask: mask && { blob: mask.blob, alpha: convertMaskToAlpha(mask) },
    });
  }
}
