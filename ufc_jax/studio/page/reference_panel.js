// The "references" widget: a list of images, each with an optional crop box.

import { createImageChooser } from "./api.js";
import { createButton, createElement, createPanel, createRow, onDrag } from "./dom.js";
import { createScaledCanvas, fillCanvas } from "./drawing.js";

const MAX_CLICK_DISTANCE = 0.02; // as a fraction of a side; a click sets one corner of the box
const PREVIEW_SIZE = 384; // pixels along the longest side

class ReferenceSlot {
  constructor(number) {
    this.canvas = createElement("canvas");
    const buttons = createRow(
      createButton("Whole", () => this.setImage(this.image)),
      createButton("Remove", () => this.setImage(null)),
    );
    this.preview = createElement("div", {}, this.canvas, buttons);
    this.element = createElement("div", { id: `reference-${number}` });
    const onImage = (image) => this.setImage(image);
    this.dropZone = createImageChooser("drop-zone", `Reference ${number}`, onImage, this.element);
    this.element.append(this.dropZone, this.preview);
    let startPoint;
    const isClick = ([x, y]) =>
      Math.hypot(x - startPoint[0], y - startPoint[1]) < MAX_CLICK_DISTANCE;
    onDrag(this.canvas, this.canvas, {
      start: (point) => (startPoint = point),
      move: (point) => isClick(point) || this.#setCropBox(startPoint, point),
      end: (point) => {
        if (!isClick(point)) this.#setCropBox(startPoint, point);
        else if (this.firstCorner) this.#setCropBox(this.firstCorner, point);
        else this.setImage(this.image, null, point);
      },
    });
    this.setImage(null);
  }

  // The box is clamped to the image, and is at least one pixel wide and high.
  #setCropBox(...corners) {
    const sides = [this.image.width, this.image.height];
    const [[left, right], [top, bottom]] = sides.map((side, axis) => {
      const coordinates = corners.map((point) => Math.round(point[axis] * side));
      const start = Math.min(Math.max(Math.min(...coordinates), 0), side - 1);
      return [start, Math.min(Math.max(...coordinates, start + 1), side)];
    });
    this.setImage(this.image, [left, top, right, bottom]);
  }

  setImage(image, box = null, firstCorner = null) {
    Object.assign(this, { image, box, firstCorner });
    this.dropZone.hidden = Boolean(image);
    this.preview.hidden = !image;
    if (!image) return;
    const { width, height } = createScaledCanvas(image, PREVIEW_SIZE);
    const context = Object.assign(this.canvas, { width, height }).getContext("2d");
    Object.assign(context, { strokeStyle: "#2563eb", lineWidth: 8 });
    if (box) {
      const [left, top, right, bottom] = box.map((x) => (x * width) / image.width);
      fillCanvas(this.canvas, "#0008");
      context.clearRect(left, top, right - left, bottom - top);
      context.strokeRect(left, top, right - left, bottom - top);
    }
    if (firstCorner)
      context.strokeRect(firstCorner[0] * width - 4, firstCorner[1] * height - 4, 8, 8);
    context.globalCompositeOperation = "destination-over";
    context.drawImage(image.bitmap, 0, 0, width, height);
  }
}

export class ReferencePanel {
  constructor({ name, max_count }) {
    this.name = name;
    this.slots = Array.from({ length: max_count }, (_, index) => new ReferenceSlot(index + 1));
    this.element = createPanel(
      name,
      "References",
      createElement("small", {}, "Drag over one to crop it."),
      createElement("div", { className: "slots" }, ...this.slots.map((slot) => slot.element)),
    );
  }

  // Fills the first empty slot, or replaces the last.
  addImage(image) {
    (this.slots.find((slot) => !slot.image) ?? this.slots.at(-1)).setImage(image);
    this.element.open = true;
  }

  readValues(attachFile) {
    const formatSlot = ({ image, box }) => attachFile(image.blob) + (box ? `@${box}` : "");
    return { [this.name]: this.slots.filter((slot) => slot.image).map(formatSlot) };
  }

  async restoreValues(values, fetchInput) {
    for (const [index, slot] of this.slots.entries()) {
      const [fileName, box] = values[this.name]?.[index]?.split("@") ?? [];
      slot.setImage(await fetchInput(fileName), box?.split(",").map(Number));
    }
  }
}
