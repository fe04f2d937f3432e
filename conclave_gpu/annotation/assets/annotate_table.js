// The cluster table: a heatmap row and a name input per cluster, with mouse and keyboard handlers.

const N_MARKERS = DATA.markers.length;
const HIGH_MARKER_THRESHOLD = 0.35;
const state = { method: null, activeCluster: null, selection: new Set(), isTyping: false, completions: [] };

const getOrderedClusters = (method) => method.order.map((id) => method.clusters[id]);
const getMarkerValues = ({ method, id }, matrixName) =>
  method[matrixName].subarray(id * N_MARKERS, (id + 1) * N_MARKERS);

function createHeatmapRow(cluster) {
  const stops = [...getMarkerValues(cluster, "shades")].map(
    (value, marker) => `${BLUE_SCALE.getColor(value)} 0 ${(100 * (marker + 1)) / N_MARKERS}%`,
  );
  const gridLines = `linear-gradient(90deg,#0000001a 1px,transparent 0) 0/${100 / N_MARKERS}%`;
  const getTooltip = ({ offsetX, target }) => {
    const marker = Math.max(
      0,
      Math.min(Math.floor((offsetX / target.clientWidth) * N_MARKERS), N_MARKERS - 1),
    );
    return `${DATA.markers[marker]}: median ${formatFixed(getMarkerValues(cluster, "medians")[marker])}`;
  };
  return createHtml("div", {
    class: "heatmap-row",
    style: `background:${gridLines},linear-gradient(90deg,${stops})`,
    tooltip: getTooltip,
  });
}

function createSizeLabel(cluster) {
  if (!IS_WEIGHTED) return createHtml("span", { class: "number" }, formatInteger(cluster.size));
  const text = formatEstimatedPercent(getCohortFraction(cluster));
  return createHtml("span", { class: "number", tooltip: describeClusterSize(cluster) }, text);
}

// Create the table row of `cluster`, and store its elements on `cluster`.
function createClusterRow(cluster) {
  const input = createHtml("input", {
    "aria-label": `Name of ${getClusterTitle(cluster)}`,
    autocomplete: "off",
    spellcheck: "false",
    onkeydown: handleKeyDown,
    oninput: handleInput,
    onfocus: () => cluster !== state.activeCluster && selectClusters([cluster]),
    onblur: () => showCompletions([]),
  });
  const suggestionButton = createHtml("button", {
    class: "link clip",
    tabindex: -1,
    onclick: () => renameSelection(cluster.suggestedName, { isSuggestion: true }),
  });
  const swatch = createSwatch("");
  const agreementLabel = createHtml("span", { class: "number" });
  const handleMouseDown = (event) => {
    const isControl = [input, suggestionButton].includes(event.target);
    if (event.target !== input || event.shiftKey || event.ctrlKey || event.metaKey) event.preventDefault();
    if (event.shiftKey) extendSelection(cluster);
    else if (event.ctrlKey || event.metaKey) toggleSelection(cluster);
    else if (!state.selection.has(cluster) || !isControl) selectClusters([cluster]);
    else if (cluster !== state.activeCluster) selectClusters(state.selection, cluster);
  };
  const row = createHtml(
    "div",
    { class: "row", onmousedown: handleMouseDown },
    createHtml("span", { class: "number" }, cluster.id),
    createSizeLabel(cluster),
    createHeatmapRow(cluster),
    createHtml("span", { class: "name-field" }, swatch, input),
    agreementLabel,
    suggestionButton,
  );
  Object.assign(cluster, { input, suggestionButton, swatch, agreementLabel, row });
  return row;
}

function renderMethodTable(method) {
  state.method = method;
  const markerLabels = DATA.markers.map((name) =>
    createHtml("span", { tooltip: name }, truncateMiddle(name, 16)),
  );
  const createTitle = (title, className = "") => createHtml("span", { class: className }, title);
  const headerRow = createHtml(
    "div",
    { class: "row header-row" },
    createTitle("Id", "number"),
    createTitle(`${DATA.unit[0].toUpperCase()}${DATA.unit.slice(1)}s`, "number"),
    createHtml("div", { class: "heatmap-row", id: "marker-names" }, markerLabels),
    createTitle("Name"),
    createHtml("span", { tooltip: "The share of the cluster's cells whose consensus is its name" }, "Agreed"),
    createTitle("Suggestion"),
  );
  const rows = getOrderedClusters(method).map((cluster) => cluster.row ?? createClusterRow(cluster));
  getElement("table").style.setProperty("--marker-count", N_MARKERS);
  setChildren(getElement("table"), headerRow, rows);
  renderNames();
}

function renderNames() {
  for (const cluster of state.method.clusters) {
    const { input, suggestionButton, swatch, agreementLabel, name, key, consensusCount, displayedCount } =
      cluster;
    if (input.value !== name) input.value = name;
    input.className = hasManualName(cluster) ? "" : "automatic";
    swatch.style.background = getClusterColor(cluster);
    setChildren(agreementLabel, key && formatPercent(consensusCount / displayedCount, 0));
    agreementLabel.classList.toggle("alert", consensusCount < displayedCount / 2);
    const [suggestion] = getSuggestions(cluster);
    const isSuggestionHidden =
      makeLabelKey(suggestion.name) === key ||
      (key && !suggestion.isConfident) ||
      (key && hasManualName(cluster) && !suggestion.isManual);
    cluster.suggestedName = isSuggestionHidden ? "" : suggestion.name;
    setChildren(suggestionButton, cluster.suggestedName);
    suggestionButton.tooltip = `${suggestion.name}\n${suggestion.reason}`;
    suggestionButton.disabled = isSuggestionHidden;
  }
  const tabs = METHODS.map((method) => {
    const namedCount = method.clusters.filter(({ key }) => key).length;
    const attributes = {
      role: "tab",
      "aria-selected": method === state.method,
      onclick: () => selectFirstCluster(method),
    };
    return createHtml("button", attributes, `${method.title} ${namedCount}/${method.clusters.length}`);
  });
  setChildren(getElement("tabs"), tabs);
  getElement("undo").disabled = !undoStack.length;
  getElement("redo").disabled = !redoStack.length;
}

function handleNamesChanged() {
  updateVocabulary();
  const { consensusCount, conflictCount, conflicts } = countVotes();
  renderCoverage(consensusCount, conflictCount);
  renderConflicts(conflicts);
  renderVocabulary();
  renderNames();
  renderOverlapsAndSuggestions(state.activeCluster);
  saveEdits();
}

// Select `clusters` and focus `activeCluster`, which defaults to the first one of the displayed method.
function selectClusters(clusters, activeCluster) {
  activeCluster ??= [...clusters].find(({ method }) => method === state.method) ?? [...clusters][0];
  Object.assign(state, { selection: new Set(clusters), activeCluster, isTyping: false });
  if (activeCluster.method !== state.method) renderMethodTable(activeCluster.method);
  for (const cluster of state.method.clusters) {
    cluster.row.classList.toggle("selected", state.selection.has(cluster));
  }
  const markerLabels = getElement("marker-names").children;
  getMarkerValues(activeCluster, "shades").forEach((value, marker) => {
    markerLabels[marker].classList.toggle("high", value > HIGH_MARKER_THRESHOLD);
  });
  activeCluster.input.focus({ preventScroll: true });
  activeCluster.input.select();
  activeCluster.row.scrollIntoView({ block: "nearest" });
  renderDetails(state.selection);
  renderOverlapsAndSuggestions(activeCluster);
}

function selectFirstCluster(method) {
  selectClusters([getOrderedClusters(method)[0]]);
}

// Add the rows from the active cluster to `cluster` to the selection.
function extendSelection(cluster) {
  const clusters = getOrderedClusters(state.method);
  const indices = [clusters.indexOf(state.activeCluster), clusters.indexOf(cluster)];
  const addedClusters = clusters.slice(Math.min(...indices), Math.max(...indices) + 1);
  selectClusters([...state.selection, ...addedClusters], cluster);
}

function toggleSelection(cluster) {
  if (!state.selection.has(cluster)) selectClusters([...state.selection, cluster], cluster);
  else if (state.selection.size > 1)
    selectClusters([...state.selection].filter((other) => other !== cluster));
}

function renameSelection(name, { isSuggestion = false } = {}) {
  const changes = [...state.selection].map((cluster) => {
    const suggestions = isSuggestion ? getSuggestions(cluster) : [];
    return { cluster, name, suggestedBy: suggestions.find((other) => other.name === name)?.source };
  });
  renameClusters(changes, { coalesce: state.isTyping });
  state.isTyping = false;
  showCompletions([]);
}

function handleInput({ target }) {
  const changes = [...state.selection].map((cluster) => ({ cluster, name: target.value }));
  renameClusters(changes, { coalesce: state.isTyping });
  state.isTyping = true;
  showCompletions(getCompletions(target.value, state.selection));
}

// Show `names` in the completion list, or hide the list if `names` is empty.
function showCompletions(names) {
  state.completions = names;
  const options = names.map((name) => {
    const handleMouseDown = (event) => {
      event.preventDefault();
      renameSelection(name);
    };
    return createHtml("div", { role: "option", class: "clip", onmousedown: handleMouseDown }, name);
  });
  const list = setChildren(getElement("completions"), options);
  list.hidden = !names.length;
  if (list.hidden) return;
  const { left, top, bottom } = state.activeCluster.input.getBoundingClientRect();
  list.style.left = `${left}px`;
  list.style.top = `${bottom + list.offsetHeight > innerHeight ? top - list.offsetHeight : bottom}px`;
}

function moveSelection(rowOffset, { extend = false } = {}) {
  const clusters = getOrderedClusters(state.method);
  const targetCluster = clusters[clusters.indexOf(state.activeCluster) + rowOffset] ?? state.activeCluster;
  showCompletions([]);
  if (extend) extendSelection(targetCluster);
  else selectClusters([targetCluster]);
}

function handleKeyDown(event) {
  if (event.isComposing) return;
  const { key, target, shiftKey } = event;
  const { activeCluster, completions, isTyping } = state;
  const isUnedited = !isTyping && target.selectionEnd - target.selectionStart === target.value.length;
  const isCaretAtEnd = target.selectionStart === target.value.length;
  const completion = (key === "Tab" || (key === "ArrowRight" && isCaretAtEnd)) && completions[0];
  const acceptedName = completion || (key === "ArrowRight" && isUnedited && activeCluster.suggestedName);
  if (acceptedName && !shiftKey) {
    renameSelection(acceptedName, { isSuggestion: !completion });
    moveSelection(1);
  } else if (key === "Enter") {
    moveSelection(1);
  } else if (key === "ArrowDown" || key === "ArrowUp") {
    moveSelection(key === "ArrowUp" ? -1 : 1, { extend: shiftKey });
  } else if (key === "Escape") {
    if (completions.length) showCompletions([]);
    else selectClusters([activeCluster]);
  } else {
    return;
  }
  event.preventDefault();
}

function navigateHistory({ isUndo }) {
  if (isUndo) restoreSnapshot(undoStack, redoStack);
  else restoreSnapshot(redoStack, undoStack);
  state.isTyping = false;
  showCompletions([]);
  state.activeCluster.input.select();
}

// Apply the first confident suggestion to each cluster of the displayed method that has no manual name.
function acceptSuggestions() {
  const changes = state.method.clusters
    .filter((cluster) => !hasManualName(cluster))
    .map((cluster) => {
      const { name, source } = getSuggestions(cluster).find(({ isConfident }) => isConfident) ?? {};
      return { cluster, name, suggestedBy: source };
    })
    .filter(({ name }) => name);
  renameClusters(changes);
  state.isTyping = false;
}

getElement("undo").onclick = () => navigateHistory({ isUndo: true });
getElement("redo").onclick = () => navigateHistory({ isUndo: false });
getElement("accept").onclick = acceptSuggestions;
document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (!(event.ctrlKey || event.metaKey) || (key !== "z" && key !== "y")) return;
  event.preventDefault();
  navigateHistory({ isUndo: key === "z" && !event.shiftKey });
});
setChildren(getElement("heatmap-legend"), BLUE_SCALE.createLegend("Median: low", "high"));
