// Puts a panel in each node that has something to show, and hands it the server's messages.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { LivePanel, NotesPanel } from "./panels.js";
import { Run } from "./run.js";

const PLAYER_HEIGHT = 260;
const live = { height: 250, make: () => new LivePanel(steer) };
const PANELS = {
  HiARModelLoader: { height: 60, make: () => new NotesPanel("Run to see the preset in force.") },
  HiARPolicy: { height: 140, make: () => new NotesPanel("Run to see what each step sees.") },
  HiARSampler: live,
  HiARPipelineSampler: live,
  HiAREndless: live,
};

const panels = new WeakMap();
const lastRuns = new Map();

async function steer(fields) {
  const body = new URLSearchParams(fields);
  const response = await api.fetchApi("/hiar/steer", { method: "POST", body });
  return response.ok ? "" : response.text();
}

/** Inside subgraphs, an id is a path such as "12:3". */
function nodeAt(id) {
  const root = { subgraph: app.rootGraph };
  return id.split(":").reduce((node, part) => node?.subgraph?.getNodeById(part), root);
}

function receive({ detail }) {
  const last = lastRuns.get(detail.node);
  if (last?.state.run > detail.run) return;
  const run = last?.state.run === detail.run ? last : new Run();
  lastRuns.set(detail.node, run);
  run.update(detail);
  if (detail.workflow && detail.workflow !== app.rootGraph.id) return; // another tab's node
  panels.get(nodeAt(detail.node))?.showRun?.(run);
}

function after(node, name, more) {
  const before = node[name];
  node[name] = function (...values) {
    const result = before?.apply(this, values);
    more(...values);
    return result;
  };
}

app.registerExtension({
  name: "HiAR.Panels",

  setup() {
    const href = new URL("hiar.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    api.addEventListener("hiar.live", receive);
  },

  nodeCreated(node) {
    const kind = PANELS[node.comfyClass];
    if (!kind) return;
    const panel = kind.make();
    panels.set(node, panel);
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => kind.height };
    node.addDOMWidget("hiar_panel", "hiar", panel.root, options).serialize = false;
    node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
    // The frontend expands %date:...% and the like only for its own saving nodes.
    const prefix = node.widgets.find(({ name }) => name === "filename_prefix");
    const expand = window.comfyAPI?.utils?.applyTextReplacements;
    if (prefix && expand) prefix.serializeValue = () => expand(app, prefix.value);
    after(node, "onExecuted", ({ hiar }) => hiar && panel.showResult(hiar[0]));
    // The frontend adds its player for a saved video without making room for it.
    after(node, "addDOMWidget", () => {
      node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1] + PLAYER_HEIGHT)]);
    });
    after(node, "onWidgetChanged", () => panel.clear?.());
    after(node, "onRemoved", () => panel.stop?.());
  },
});
