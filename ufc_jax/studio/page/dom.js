// DOM helpers. Strings are only ever inserted as text nodes, so user input cannot become markup.

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const createRow = (...children) => createElement("div", { className: "row" }, ...children);

export const createButton = (text, onclick) =>
  createElement("button", { type: "button", onclick }, text);

export const createLabel = (text, input) => createElement("label", {}, text, input);

export const createSlider = (range) => createElement("input", { type: "range", ...range });

export const createPanel = (id, title, ...children) =>
  createElement("details", { id, open: true }, createElement("summary", {}, title), ...children);

export function showMessage(text, className = "") {
  const onclick = (event) => event.target.remove();
  $("#messages").append(createElement("p", { className, title: "Dismiss", onclick }, text));
}

// Calls start(point), move(point) and end(point) during a drag that begins on `element`.
// A point is [x, y], as fractions of the width and height of `area`.
export function onDrag(element, area, { start, move, end }) {
  const getPoint = (event) => {
    const box = area.getBoundingClientRect();
    return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
  };
  element.onpointerdown = (downEvent) => {
    if (downEvent.button || !downEvent.isPrimary) return;
    element.setPointerCapture(downEvent.pointerId);
    start(getPoint(downEvent));
    element.onpointermove = (event) => event.isPrimary && move(getPoint(event));
    element.onpointerup = element.onpointercancel = (event) => {
      element.onpointermove = element.onpointerup = element.onpointercancel = null;
      end?.(getPoint(event));
    };
  };
}
