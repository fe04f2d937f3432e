// The side panel: details of the selected clusters, conflicts and the names in use.

const HIGHLIGHT_COLOR = "#c2410c";
const N_BINS = 32;
const MAX_LISTED_SAMPLES = 200;
const MAX_LISTED_CONFLICTS = 6;

const getClusterTitle = ({ method, id }) => `${method.title} ${id}`;
const formatEstimatedPercent = (fraction) => formatPercent(fraction, fraction < 0.01 ? 2 : 1);
const formatCellCount = (count) => `${IS_WEIGHTED ? "About " : ""}${formatCount(Math.round(count), "cell")}`;
const getCohortFraction = ({ method, id }) => method.estimatedSizes[id] / TOTAL_WEIGHT;
const describeClusterSize = (cluster) =>
  IS_WEIGHTED
    ? `about ${formatEstimatedPercent(getCohortFraction(cluster))} of all ${DATA.unit}s, ` +
      `${formatInteger(cluster.size)} clustered`
    : `${formatCount(cluster.size, DATA.unit)}, ` +
      `${formatPercent(cluster.size / DATA.total)} of those clustered`;
const createBarRow = (content, fraction, color, tooltip, text = formatPercent(fraction, 0)) =>
  createHtml(
    "div",
    { class: "bar-row", tooltip },
    createHtml("span", { class: "clip" }, content),
    createBar(fraction, color),
    createHtml("span", { class: "number" }, text),
  );
const createHeading = (title, subtitle) =>
  createHtml("h3", { class: "clip" }, title, " ", createHtml("span", {}, subtitle));

function createDensityPolygon(histogram, isSelected) {
  const smoothed = [...histogram].map(
    (count, bin) => 2 * count + (histogram[bin - 1] ?? count) + (histogram[bin + 1] ?? count),
  );
  const maxCount = getMaximum(smoothed) || 1;
  const outline = smoothed.map((count, bin) => `${bin},${1 - count / maxCount}`).join(" ");
  return createSvg("polygon", {
    points: `0,1 ${outline} ${N_BINS - 1},1`,
    fill: isSelected ? HIGHLIGHT_COLOR : "#8a95a5",
    opacity: isSelected ? 0.6 : 0.8,
  });
}

// Plot each marker for the cells in `selectionMask` and for the others, sorted by the difference in means.
function createRidgePlots(selectionMask) {
  const getMeanBin = (histogram) => sum(histogram.map((count, bin) => count * bin)) / (sum(histogram) || 1);
  const plots = DATA.markers.map((name, marker) => {
    const histograms = [new Float64Array(N_BINS), new Float64Array(N_BINS)];
    const intensities = DATA.cells.levels.subarray(marker * N_CELLS, (marker + 1) * N_CELLS);
    for (let cell = 0; cell < N_CELLS; cell++)
      histograms[selectionMask[cell]][(intensities[cell] * N_BINS) >> 8] += WEIGHTS[cell];
    const [unselectedMean, selectedMean] = histograms.map(getMeanBin);
    const polygons = histograms.map((histogram, maskValue) =>
      createDensityPolygon(histogram, maskValue === 1),
    );
    const plot = createSvg("svg", { viewBox: `0 0 ${N_BINS - 1} 1`, preserveAspectRatio: "none" }, polygons);
    const element = createHtml("div", { tooltip: name }, createHtml("div", { class: "clip" }, name), plot);
    return { meanDifference: selectedMean - unselectedMean, element };
  });
  const sortedPlots = sortDescending(plots, ({ meanDifference }) => meanDifference);
  return createHtml(
    "div",
    { class: "ridges" },
    sortedPlots.map(({ element }) => element),
  );
}

// `sampleEntries` lists [sample, selected cell count] in descending order of count.
function createSelectionMaps(selectionMask, sampleEntries) {
  const embedding = new ScatterView(DATA.cells).createCanvas({
    getColor: (cell) => selectionMask[cell] && HIGHLIGHT_COLOR,
    label: "Embedding",
    radiusFactor: 0.3,
  });
  const panels = [createHtml("div", {}, createHeading("Embedding"), embedding)];
  if (DATA.tissue && sampleEntries.length) {
    const samples = sampleEntries.map(([sample]) => sample);
    const container = createHtml("div", {
      tooltip:
        `Only clustered ${DATA.unit}s can be marked. ` + "Grey ones outline the tissue, and may be thinned.",
    });
    const getColor = (point) => selectionMask[DATA.tissue.cell[point] - 1] && HIGHLIGHT_COLOR;
    const renderSample = (sample) =>
      setChildren(
        container,
        ScatterView.fromSample(DATA.tissue, sample).createCanvas({ getColor, label: "Tissue" }),
      );
    const select = createHtml("select", {
      "aria-label": "Sample",
      onchange: ({ target }) => renderSample(samples[target.value]),
    });
    setOptions(
      select,
      samples.map((sample) => `Tissue: ${DATA.samples[sample]}`),
    );
    panels.push(createHtml("div", {}, createHtml("h3", {}, select), container));
    renderSample(samples[0]);
  }
  return [
    createHtml("div", { class: "two-columns" }, panels),
    IS_WEIGHTED &&
      createHint(
        "Rare populations are over-represented among these points. " +
          `Percentages, medians and histograms are estimates for all ${DATA.unit}s.`,
      ),
  ];
}

function countCellsBySample(selectionMask) {
  const selectedCounts = new Map();
  const totalCounts = new Map();
  DATA.cells.sample.forEach((sample, cell) => {
    incrementCount(totalCounts, sample, WEIGHTS[cell]);
    if (selectionMask[cell]) incrementCount(selectedCounts, sample, WEIGHTS[cell]);
  });
  return { selectedCounts, totalCounts };
}

function createSampleFractions(sampleEntries, selectedCounts, totalCounts) {
  const clusteredCounts = new Map();
  for (const sample of DATA.cells.sample) incrementCount(clusteredCounts, sample, 1);
  const getFraction = ([sample, count]) => count / totalCounts.get(sample);
  const rows = sortDescending(sampleEntries, getFraction).map((entry) => {
    const [sample, count] = entry;
    const fraction = getFraction(entry);
    const total = formatCount(clusteredCounts.get(sample), `clustered ${DATA.unit}`);
    const tooltip = IS_WEIGHTED ? `Estimated from the sample's ${total}` : `${count} of ${total}`;
    const text = IS_WEIGHTED ? formatEstimatedPercent(fraction) : formatPercent(fraction, 0);
    return createBarRow(DATA.samples[sample], fraction, HIGHLIGHT_COLOR, tooltip, text);
  });
  const selectedTotal = sum([...selectedCounts.values()]);
  const [topSample, topCount] = sampleEntries[0] ?? [];
  const isSampleSpecific = totalCounts.size > 2 && topCount > 0.8 * selectedTotal;
  return [
    createHeading("Share of each sample", `found in ${selectedCounts.size} of ${totalCounts.size}`),
    isSampleSpecific &&
      createHtml(
        "div",
        { class: "alert" },
        `${formatPercent(topCount / selectedTotal, 0)} of its ${DATA.unit}s ` +
          `are in ${DATA.samples[topSample]}.`,
      ),
    createHtml("div", { id: "sample-fractions" }, rows),
  ];
}

function renderDetails(selectedClusters) {
  const selectionMask = new Uint8Array(N_CELLS);
  for (const method of METHODS) {
    const isSelected = method.clusters.map((cluster) => selectedClusters.has(cluster));
    method.ids.forEach((id, cell) => (selectionMask[cell] |= isSelected[id]));
  }
  const { selectedCounts, totalCounts } = countCellsBySample(selectionMask);
  const sampleEntries = sortByCount(selectedCounts).slice(0, MAX_LISTED_SAMPLES);
  const [cluster] = selectedClusters;
  const heading =
    selectedClusters.size === 1
      ? createHeading(getClusterTitle(cluster), describeClusterSize(cluster))
      : createHeading(`${selectedClusters.size} clusters`, "typing names them all");
  setChildren(
    getElement("details"),
    heading,
    N_CELLS < DATA.total &&
      createHint(
        `Plots and percentages use ${formatInteger(N_CELLS)} of the ${formatInteger(DATA.total)} ` +
          "clustered cells, thinned for display.",
      ),
    createHint(
      "Square-root axes, low to high: ",
      createHtml("b", { style: `color:${HIGHLIGHT_COLOR}` }, `these ${DATA.unit}s`),
      " and the rest (grey)",
    ),
    createRidgePlots(selectionMask),
    createSelectionMaps(selectionMask, sampleEntries),
    createHtml("div", { id: "related" }),
    totalCounts.size > 1 && createSampleFractions(sampleEntries, selectedCounts, totalCounts),
  );
}

// Render the details of `cluster` that depend on the names.
function renderOverlapsAndSuggestions(cluster) {
  const overlaps = sortByCount(cluster.overlaps)
    .filter(([, count]) => count >= 0.1 * cluster.displayedCount)
    .sort(([a], [b]) => a.methodIndex - b.methodIndex);
  const overlapRows = overlaps.map(([other, count]) => {
    const link = createHtml(
      "button",
      { class: "link", onclick: () => selectClusters([other]) },
      getClusterTitle(other),
    );
    const formatOverlap = (target) =>
      `${formatPercent(count / target.displayedCount, 0)} of ${getClusterTitle(target)}`;
    const tooltip = `${formatOverlap(cluster)}\n${formatOverlap(other)}`;
    return createBarRow(
      [link, ` ${other.name || "(no name)"}`],
      count / cluster.displayedCount,
      getClusterColor(other),
      tooltip,
    );
  });
  const suggestionRows = getSuggestions(cluster).map(({ name, reason }) => {
    const acceptSuggestion = () => renameSelection(name, { isSuggestion: true });
    const link = createHtml("button", { class: "link", onclick: acceptSuggestion }, name);
    return createHtml(
      "div",
      { class: "clip", tooltip: reason },
      link,
      createHtml("span", { class: "hint" }, ` ${reason}`),
    );
  });
  setChildren(
    getElement("related"),
    METHODS.length > 1 && [createHeading("Same cells under other methods"), overlapRows],
    createHeading("Suggestions"),
    suggestionRows,
  );
}

function renderCoverage(consensusCount, conflictCount) {
  const createSegment = (count, color) =>
    createHtml("div", { style: `width:${(100 * count) / TOTAL_WEIGHT}%;background:${color}` });
  setChildren(
    getElement("meter"),
    createSegment(consensusCount, "#009e73"),
    createSegment(conflictCount, HIGHLIGHT_COLOR),
  );
  const formatFraction = (count) => formatPercent(count / TOTAL_WEIGHT, 0);
  const scrollToConflicts = () => getElement("conflicts").scrollIntoView({ block: "center" });
  setChildren(
    getElement("coverage"),
    createHtml("b", {}, formatFraction(consensusCount)),
    ` of ${DATA.unit}s have a consensus, `,
    createHtml("b", { class: conflictCount ? "alert" : "" }, formatFraction(conflictCount)),
    " ",
    createHtml("button", { class: "link", onclick: scrollToConflicts }, "conflict"),
    ", ",
    createHtml("b", {}, formatFraction(Math.max(0, TOTAL_WEIGHT - consensusCount - conflictCount))),
    " lack names",
  );
}

function renderConflicts(conflicts) {
  const largestConflicts = sortDescending(conflicts, ({ count }) => count).slice(0, MAX_LISTED_CONFLICTS);
  const rows = largestConflicts.map(({ clusters, count }) => {
    const links = clusters.map((cluster, index) => [
      index > 0 && " / ",
      createHtml(
        "button",
        { class: "link clip", tooltip: getClusterTitle(cluster), onclick: () => selectClusters([cluster]) },
        cluster.name || "(no name)",
      ),
    ]);
    return createHtml("div", {}, `${formatCellCount(count)}: `, links);
  });
  setChildren(getElement("conflicts"), rows.length ? rows : "None.");
}

function renderVocabulary() {
  const entries = [...vocabulary.values()].sort((a, b) => a.name.localeCompare(b.name));
  const buttons = entries.map(({ name, key, typeKey, color, clusters }) => {
    const typeClusters = CLUSTERS.filter((cluster) => cluster.typeKey === typeKey);
    const methodCount = new Set(typeClusters.map(({ methodIndex }) => methodIndex)).size;
    const warning = methodCount < DATA.votes && createHtml("span", { class: "alert" }, " (too few methods)");
    const tooltip = clusters.map(getClusterTitle).join(", ");
    return createHtml(
      "button",
      { class: "clip", onclick: () => selectClusters(clusters), tooltip },
      createSwatch(color),
      name,
      typeKey !== key && ` → ${RENAMES.get(key)}`,
      warning,
    );
  });
  setChildren(getElement("vocabulary"), buttons);
}
