// The elements inside our nodes. Text from the server or a user is only ever set as text.

import { deviceColour, drawGrid, shownBlocks } from "./grid.js";

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const lines = (notes) => notes.map((note) => element("div", "", note));

/** Notes from a node's last execution and, for a policy, the levels of its steps. */
export class NotesPanel {
  root = element("div", "hiar-panel hiar-scroll");

  constructor(placeholder) {
    this.placeholder = placeholder;
    this.clear();
  }

  clear() {
    this.root.replaceChildren(element("div", "hiar-dim", this.placeholder));
  }

  showResult({ notes, levels }) {
    this.root.replaceChildren(...lines(notes));
    if (!levels) return;
    const bar = (level) => {
      const cell = element("div", "hiar-level", level ? String(Math.round(level)) : "clean");
      cell.style.setProperty("--level", `${level / 10}%`);
      return cell;
    };
    const heads = ["step", "its own noise", "its context's noise"];
    const rows = levels.flatMap((pair, step) => [element("div", "", step + 1), ...pair.map(bar)]);
    const cells = [...heads.map((head) => element("div", "hiar-dim", head)), ...rows];
    this.root.append(element("div", "hiar-levels", ...cells));
  }
}

/** A sampler's video so far, its grid, its speed and its notes. */
export class LivePanel {
  #screen = element("canvas", "hiar-screen");
  #caption = element("div", "hiar-caption");
  #idle = element("div", "hiar-idle hiar-dim", "The video plays here as it forms.");
  #grid = element("canvas", "hiar-grid");
  #legend = element("div", "hiar-legend");
  #speed = element("div", "hiar-speed");
  #notes = element("div", "hiar-notes hiar-scroll hiar-dim");
  #event = element("input", "");
  #finish = element("button", "", "Finish");
  #controls = element("div", "hiar-row", this.#event, this.#finish);
  #stage = element("div", "hiar-stage", this.#screen, this.#idle, this.#caption);
  root = element(
    "div",
    "hiar-panel hiar-live",
    this.#controls,
    this.#stage,
    this.#grid,
    element("div", "hiar-row hiar-status", this.#legend, this.#speed),
    this.#notes,
  );
  #run;
  #timer;
  #fps;

  /** `steer` posts its fields to a run, and resolves to any complaint. */
  constructor(steer) {
    const send = async (fields) => {
      const complaint = await steer({ token: this.#run.state.token, ...fields });
      if (complaint) this.#notes.prepend(...lines([complaint]));
    };
    this.#controls.hidden = this.#grid.hidden = true;
    this.#event.placeholder = "Type what happens next, then Enter";
    this.#event.onkeydown = ({ key, isComposing }) => {
      if (key !== "Enter" || isComposing) return;
      send({ prompt: this.#event.value });
      this.#event.value = "";
    };
    this.#finish.title = "End the video here and go on with the workflow";
    this.#finish.onclick = () => send({ finish: "" });
    this.#grid.title = "Blocks across, denoising steps down. Click to play from there.";
    this.#grid.onclick = ({ offsetX }) => {
      const { first, count } = shownBlocks(this.#run);
      this.#run.seek(first + Math.floor((offsetX / this.#grid.clientWidth) * count));
    };
  }

  showResult({ notes }) {
    this.#notes.replaceChildren(...lines(notes));
  }

  showRun(run) {
    this.#run = run;
    const { grid, notes = [], reply, speed, ended, token, takesPrompts, fps } = run.state;
    this.showResult({ notes: reply ? [reply, ...notes] : notes });
    this.#speed.textContent = ended ? [ended, speed.split(",")[0]].filter(Boolean).join(", ") : speed;
    this.#controls.hidden = !token || Boolean(ended);
    this.#event.hidden = !takesPrompts;
    this.#grid.hidden = !grid;
    this.#legend.replaceChildren(
      ...Object.entries(grid?.devices ?? {}).map(([device, name]) => {
        const entry = element("span", "", name);
        entry.style.setProperty("--colour", deviceColour(device));
        return entry;
      }),
    );
    if (!fps || fps === this.#fps) return;
    this.stop();
    this.#fps = fps;
    this.#timer = setInterval(() => this.#draw(), 1000 / fps);
  }

  stop() {
    clearInterval(this.#timer);
    this.#fps = undefined;
  }

  #draw() {
    if (document.hidden || !this.root.clientWidth) return;
    const { piece, row } = this.#run.advance() ?? {};
    const { grid } = this.#run.state;
    if (grid) drawGrid(this.#grid, this.#run, piece?.index);
    this.#idle.hidden = Boolean(piece);
    this.#screen.hidden = !piece;
    this.#caption.textContent =
      piece && !piece.final ? `draft after step ${piece.step + 1} of ${grid.steps}` : "";
    if (!piece) return;
    const [width, height] = [piece.image.width, piece.image.height / piece.count];
    Object.assign(this.#screen, { width, height });
    this.#screen.getContext("2d").drawImage(piece.image, 0, -row * height);
  }
}
