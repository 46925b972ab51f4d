// Canvas helpers and undo. A stroke's points are fractions of the image's width and height.

import { createButton, createElement } from "./dom.js";

export function createScaledCanvas({ width, height }, longestSide) {
  const scale = longestSide / Math.max(width, height);
  const scaleSide = (pixels) => Math.max(Math.round(pixels * scale), 1);
  return createElement("canvas", { width: scaleSide(width), height: scaleSide(height) });
}

export function drawStrokes(canvas, strokes, color) {
  const context = canvas.getContext("2d");
  Object.assign(context, { strokeStyle: color, lineCap: "round", lineJoin: "round" });
  for (const { width, points } of strokes) {
    context.lineWidth = width * Math.max(canvas.width, canvas.height);
    context.beginPath();
    // The offset gives a single click a nonzero length, so that it draws a dot.
    context.moveTo(points[0][0] * canvas.width - 0.01, points[0][1] * canvas.height);
    for (const [x, y] of points) context.lineTo(x * canvas.width, y * canvas.height);
    context.stroke();
  }
}

export function fillCanvas(canvas, color, compositeOperation = "source-over") {
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: color, globalCompositeOperation: compositeOperation });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.globalCompositeOperation = "source-over";
}

export const encodeCanvas = (canvas) => new Promise((resolve) => canvas.toBlob(resolve));

// An editor renders and submits only `current`, so the screen always matches the request.
export class UndoableState {
  #undoStack = [];

  constructor(current, render) {
    Object.assign(this, { current, render });
    this.undoButton = createButton("Undo", () => this.amend(this.#undoStack.pop()));
    this.undoButton.disabled = true;
  }

  // Applies `changes` as a new undo step.
  commit(changes) {
    this.#undoStack.push(this.current);
    this.amend(changes);
  }

  // Applies `changes` within the current undo step.
  amend(changes) {
    this.current = { ...this.current, ...changes };
    this.undoButton.disabled = !this.#undoStack.length;
    this.render();
  }

  // Returns handlers for `onDrag`. `toImagePoint` maps a point from the element to the image.
  createBrushHandlers(getWidth, toImagePoint = (point) => point) {
    let stroke;
    return {
      start: (point) => {
        stroke = { width: getWidth(), points: [toImagePoint(point)] };
        this.commit({ strokes: [...this.current.strokes, stroke] });
      },
      move: (point) => {
        stroke.points.push(toImagePoint(point));
        this.render();
      },
    };
  }
}
