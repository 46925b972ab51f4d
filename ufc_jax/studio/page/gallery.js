// The latest results, the selected result's details, and the history of the output directory.

import { enqueueAction, fetchJson } from "./api.js";
import { $, createElement } from "./dom.js";

export const getImageUrl = ({ name, version }, route) =>
  `${route}/${encodeURIComponent(name)}?${version}`;

const formatScores = ({ relevance, fidelity } = {}) =>
  relevance == null ? "" : `relevance ${relevance.toFixed(2)}\nfidelity ${fidelity.toFixed(2)}`;

const createFigure = (content, caption, className = "") =>
  createElement("figure", { className }, content, createElement("figcaption", {}, caption));

function createIterationFigure(iteration, index) {
  const caption = `${index + 1}${iteration.chosen ? ", chosen" : ""}\n${formatScores(iteration)}`;
  const image = createElement("img", { src: iteration.image, alt: "" });
  return createFigure(image, caption, iteration.chosen ? "chosen" : "");
}

export class Gallery {
  constructor(onRestore) {
    this.onRestore = onRestore;
    $("#load-older").onclick = () => enqueueAction(() => this.loadOlderResults());
  }

  #createThumbnail(result, route = "thumbnails") {
    const { text } = result.form;
    const src = getImageUrl(result, route);
    const image = createElement("img", { src, alt: text || "No prompt", loading: "lazy" });
    const button = createElement("button", { className: "thumbnail", title: text, result }, image);
    button.onclick = () => this.selectResult(result);
    button.ondblclick = () => this.onRestore(result);
    return button;
  }

  #createResultFigure(result) {
    const scores = formatScores(result.iterations?.find((iteration) => iteration.chosen));
    return createFigure(this.#createThumbnail(result, "previews"), scores.replace("\n", ", "));
  }

  // Only results generated since the page was loaded have a batch, iterations and a command.
  selectResult(result) {
    const { batch = [result], iterations = [], illustration, command, form } = result;
    if (!this.selected?.batch?.includes(result))
      $("#results").replaceChildren(...batch.map((item) => this.#createResultFigure(item)));
    this.selected = result;
    for (const thumbnail of document.querySelectorAll(".thumbnail"))
      thumbnail.ariaPressed = thumbnail.result === result;
    const summary = [
      form.text && `“${form.text}”`,
      result.name,
      `seed ${form.seed}`,
      result.step != null && `step ${result.step}`,
    ];
    $("#summary").textContent = summary.filter(Boolean).join(" · ");
    Object.assign($("#download"), { href: getImageUrl(result, "results"), download: result.name });
    $("#iterations").replaceChildren(...iterations.map(createIterationFigure));
    if (illustration) $("#illustration").src = illustration;
    $("#command").textContent = command ?? "";
    $("#selected").hidden = false;
    $("#iterations-panel").hidden = iterations.length < 2;
    $("#illustration-panel").hidden = !illustration;
    $("#command-panel").hidden = !command;
  }

  addBatch({ results, illustration, command }) {
    for (const result of results) Object.assign(result, { batch: results, illustration, command });
    $("#history").prepend(...results.map((result) => this.#createThumbnail(result)).reverse());
    this.selectResult(results[0]);
  }

  async loadOlderResults() {
    const query = this.oldestName ? `?before=${encodeURIComponent(this.oldestName)}` : "";
    const { results, has_more } = await fetchJson(`history${query}`);
    $("#history").append(...results.map((result) => this.#createThumbnail(result)));
    $("#load-older").hidden = !has_more;
    this.oldestName = results.at(-1)?.name;
    if (!this.selected && results.length) this.selectResult(results[0]);
  }
}
