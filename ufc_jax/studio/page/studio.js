// The entry point. The page holds all state, and each request carries the current form.

import { enqueueAction, fetchImage, fetchJson } from "./api.js";
import { $, createButton, createElement, showMessage } from "./dom.js";
import { FieldPanel } from "./field_panel.js";
import { Gallery, getImageUrl } from "./gallery.js";
import { MaskEditor } from "./mask_editor.js";
import { ReferencePanel } from "./reference_panel.js";
import { SketchEditor } from "./sketch_editor.js";

const CHECKPOINT_POLL_INTERVAL_MS = 10_000;

const model = await fetchJson("model");

// A control's `widget_type` selects its panel.
const {
  references: [referenceControl] = [],
  canvas: canvasControls,
  sketch: imageControls = [],
  field: fieldControls = [],
} = Object.groupBy(model.controls, ({ widget_type, is_image }) =>
  widget_type === "field" && is_image ? "sketch" : widget_type,
);
const fieldPanel = new FieldPanel(fieldControls, model);
const referencePanel = referenceControl && new ReferencePanel(referenceControl);
const sketchEditors = imageControls.map((control) => new SketchEditor(control, model.image_size));
const maskEditor =
  canvasControls &&
  new MaskEditor(
    canvasControls.map((control) => control.name),
    (editor) => sketchEditors.forEach((sketchEditor) => sketchEditor.alignWith(editor)),
  );
const imagePanels = [referencePanel, maskEditor, ...sketchEditors].filter(Boolean);
const panels = [fieldPanel, ...imagePanels];
const gallery = new Gallery(restoreForm);

// Reads every panel synchronously. Only the encoding of canvases is awaited.
async function buildRequestBody() {
  const files = [];
  const attachFile = (file) => String(files.push(file) - 1);
  const form = {
    model: model.identity,
    step: $("#checkpoint").value,
    text: $("#text").value,
    seed: fieldPanel.seed.valueAsNumber,
    num: fieldPanel.imageCount.valueAsNumber,
    controls: Object.assign({}, ...panels.map((panel) => panel.readValues(attachFile))),
  };
  const body = new FormData();
  body.append("form", JSON.stringify(form));
  for (const file of await Promise.all(files)) body.append("files", file);
  return body;
}

let pendingCount = 0;
function updatePendingCount(delta) {
  pendingCount += delta;
  $("#output").ariaBusy = pendingCount > 0;
  $("#generate").textContent = pendingCount ? "Generating…" : "Generate";
}

async function generateImages(body) {
  updatePendingCount(1);
  try {
    const batch = await fetchJson("generate", { method: "POST", body });
    batch.warnings.forEach((warning) => showMessage(warning));
    gallery.addBatch(batch);
    // On a narrow screen the results are above the panels, and may be scrolled out of view.
    if ($("#results").getBoundingClientRect().bottom < $("header").offsetHeight)
      $("#output").scrollIntoView();
  } catch (error) {
    showMessage(error.message, "error");
  } finally {
    updatePendingCount(-1);
  }
}

function restoreForm({ form, restore_warnings, step }) {
  $("#messages").replaceChildren();
  restore_warnings.forEach((warning) => showMessage(warning));
  $("#text").value = form.text;
  fieldPanel.seed.value = form.seed;
  fieldPanel.imageCount.value = form.num;
  fieldPanel.restoreValues(form.controls);
  restoreCheckpoint(step);
  const fetchInput = async (name) => (name ? fetchImage(`inputs/${name}`) : null);
  for (const panel of imagePanels)
    enqueueAction(() => panel.restoreValues(form.controls, fetchInput));
}

// Returns a button that loads the selected result into `panel`, if the model has that panel.
function createReuseButton(text, panel, onImage) {
  if (!panel) return null;
  return createButton(text, () => {
    const url = getImageUrl(gallery.selected, "results");
    enqueueAction(async () => {
      onImage(await fetchImage(url));
      panel.element.scrollIntoView({ block: "nearest" });
    });
  });
}

const listCheckpointOptions = () => [...$("#checkpoint").options].map((option) => option.value);

// The selected step stays listed after the run deletes it, so that a request reports the deletion.
function showCheckpoints(steps, selectedStep) {
  const values = [...new Set(["", ...steps, selectedStep])];
  if (String(values) === String(listCheckpointOptions())) return;
  $("#checkpoint").replaceChildren(
    ...values.map((value) => new Option(value || "newest", value, false, value === selectedStep)),
  );
}

// The latest step is restored as "newest", which follows a run that is still training.
function restoreCheckpoint(step) {
  const steps = listCheckpointOptions()
    .map((value) => Number.parseInt(value))
    .filter(Number.isInteger);
  const latestStep = Math.max(...steps);
  if (steps.includes(step)) $("#checkpoint").value = step === latestStep ? "" : step;
  else if (step != null && step < latestStep)
    showMessage(`The run no longer has a checkpoint at step ${step}.`);
}

async function refreshCheckpoints() {
  const steps = await fetchJson("checkpoints").catch(() => null);
  if (steps) showCheckpoints(steps, $("#checkpoint").value);
}

const { width, height } = model.image_size;
$("h1").textContent = `${model.name}, ${width}×${height}`;
document.body.style.setProperty("--aspect-ratio", width / height);
Object.assign($("#text"), { value: model.examples[0] ?? "", hidden: !model.reads_text });
$("#examples").append(
  ...model.examples.map((text) => createButton(text, () => ($("#text").value = text))),
);
$("#controls").append(...panels.map((panel) => panel.element));
const actions = [
  createReuseButton("Use as a reference", referencePanel, (x) => referencePanel.addImage(x)),
  createReuseButton("Paint over it", maskEditor, (x) => maskEditor.setImage(x)),
  createButton("Bring back its controls", () => restoreForm(gallery.selected)),
  createElement("a", { id: "download", className: "button" }, "Download"),
];
$("#actions").append(...actions.filter(Boolean));
if (model.checkpoints.length) {
  $("#checkpoint").parentElement.hidden = false;
  showCheckpoints(model.checkpoints, model.step);
  $("#checkpoint").onpointerenter = $("#checkpoint").onfocus = refreshCheckpoints;
  setInterval(refreshCheckpoints, CHECKPOINT_POLL_INTERVAL_MS);
}
$("#prompt-form").onsubmit = (event) => {
  event.preventDefault();
  $("#messages").replaceChildren();
  enqueueAction(async () => void generateImages(await buildRequestBody()));
};
// By default, a file dropped outside a panel would replace the page and lose its state.
window.ondragover = window.ondrop = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
$("#generate").disabled = false;
enqueueAction(() => gallery.loadOlderResults());
