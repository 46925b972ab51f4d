// The seed, the image count, and every control that is a text field or a list of choices.
// An empty field leaves its control at the model's default.

import { createElement, createLabel, createRow } from "./dom.js";

const LABELS = { negative: "Steer away from", sampler: "Sampler", guidance: "Guidance" };

function createInput({ name, choices, help }) {
  if (!choices.length) return createElement("input", { placeholder: name in LABELS ? "" : help });
  const options = choices.map((choice) => new Option(choice));
  return createElement("select", {}, new Option("default", ""), ...options);
}

const labelInputs = (inputs) =>
  Object.entries(inputs)
    .filter(([, input]) => input)
    .map(([name, input]) => createLabel(LABELS[name] ?? name, input));

export class FieldPanel {
  constructor(controls, model) {
    this.controls = controls;
    this.seed = createElement("input", { type: "number", min: 0, value: 0 });
    this.imageCount = createElement("input", {
      type: "number",
      min: 1,
      max: model.max_image_count,
      value: model.default_image_count,
    });
    this.inputs = Object.fromEntries(
      controls.map((control) => [control.name, createInput(control)]),
    );
    const { sampler, guidance, negative, ...otherInputs } = this.inputs;
    if (sampler && guidance) {
      guidance.inputMode = "decimal";
      sampler.onchange = () => (guidance.placeholder = model.default_guidance[sampler.value] ?? "");
      sampler.onchange();
    }
    const fullWidthLabels = labelInputs({ negative: model.reads_text && negative, ...otherInputs });
    this.element = createElement(
      "div",
      {},
      createRow(
        createLabel("Seed", this.seed),
        createLabel("Count", this.imageCount),
        ...labelInputs({ sampler, guidance }),
      ),
      ...fullWidthLabels.map((label) => createRow(label)),
    );
  }

  readValues() {
    const entries = this.controls.map(({ name, max_count }) => {
      const { value } = this.inputs[name];
      return [name, max_count ? value.split(/\s+/).filter(Boolean) : value];
    });
    return Object.fromEntries(entries);
  }

  restoreValues(values) {
    for (const [name, input] of Object.entries(this.inputs)) {
      input.value = [values[name] ?? ""].flat().join(" ");
      input.onchange?.();
    }
  }
}
