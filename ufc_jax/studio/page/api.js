// Requests to the server, which keeps no page state.

import { createElement, showMessage } from "./dom.js";

export async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server is not responding. Restart it: this page keeps its state.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(
    typeof detail === "string" ? detail : "The server failed. See its terminal for the error.",
  );
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

// The server decodes the file as `generate` does, in any format and with its EXIF orientation.
async function decodeImage(file) {
  const blob = new Blob([await file.arrayBuffer()]); // the file may later change or be deleted
  const name = encodeURIComponent(file.name ?? "The image");
  const response = await sendRequest(`preview?name=${name}`, { method: "POST", body: blob });
  const [width, height] = response.headers.get("image-size").split("x").map(Number);
  return { blob, width, height, bitmap: await createImageBitmap(await response.blob()) };
}

export const fetchImage = async (path) => decodeImage(await (await sendRequest(path)).blob());

// Runs actions in submission order, so that none starts while an image is still loading.
let queueTail = Promise.resolve();
export function enqueueAction(action) {
  queueTail = queueTail.then(action).catch((error) => showMessage(error.message, "error"));
  return queueTail;
}

// Returns a label that opens the file chooser. Files dropped on `dropArea` are opened too.
export function createImageChooser(className, text, onImage, dropArea) {
  const openFile = (file) => file && enqueueAction(async () => onImage(await decodeImage(file)));
  const input = createElement("input", { type: "file" });
  input.onchange = () => {
    openFile(input.files[0]);
    input.value = "";
  };
  dropArea.ondragover = (event) => event.preventDefault();
  dropArea.ondrop = (event) => {
    event.preventDefault();
    openFile(event.dataTransfer.files[0]);
  };
  return createElement("label", { className }, text, input);
}
