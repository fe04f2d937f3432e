// Tissue maps of one sample: cell types under each labelling, confidence tiles and flagged regions.

const LABELINGS = ["Consensus", ...METHODS];
const CONSENSUS_LABELING = 0;

const getSampleRegions = (sample) =>
  range(DATA.regions?.sample.length ?? 0).filter((region) => DATA.regions.sample[region] === sample);
const createPanel = (title, canvas) =>
  createHtml("div", {}, createHtml("h3", { class: "clip" }, title), canvas);

function getTileGrid(sample) {
  const [left, top, columnCount, rowCount, tileSize] = DATA.tiles.grids[sample];
  return { left, top, columnCount, rowCount, tileSize };
}

function getCellTooltip(cell) {
  const { labels, confidence } = DATA.tissue;
  const lines = LABELINGS.map((name, labeling) => `${name}: ${TYPE_NAMES[labels[labeling][cell]]}`);
  return [...lines, `Confidence: ${formatFixed(confidence[cell] / 255)}`].join("\n");
}

// Return a `drawOverlay` callback that outlines the flagged regions of `sample`.
function createRegionOverlay(sample) {
  const regions = getSampleRegions(sample);
  return (context, { projectX, projectY, scale }) => {
    for (const stroke of [
      { strokeStyle: "#fff", lineWidth: 6 },
      { strokeStyle: "#000", lineWidth: 2.5 },
    ]) {
      Object.assign(context, stroke);
      const size = DATA.regions?.side * scale;
      for (const region of regions) {
        context.strokeRect(projectX(DATA.regions.x[region]), projectY(DATA.regions.y[region]), size, size);
      }
    }
  };
}

function createTypeMap(view, sample, labeling, getColor) {
  return view.createCanvas({
    getColor,
    getTooltip: getCellTooltip,
    drawOverlay: createRegionOverlay(sample),
    label: LABELINGS[labeling],
  });
}

function createConfidenceMap(view, sample) {
  const { left, top, columnCount, rowCount, tileSize } = getTileGrid(sample);
  // Code 0 is an empty tile; codes 1 to 255 are confidences from 0 to 1.
  const getTileCode = (column, row) =>
    DATA.tiles.confidence[DATA.tiles.starts[sample] + row * columnCount + column];
  const decodeConfidence = (code) => (code - 1) / 254;
  const image = createHtml("canvas", { width: columnCount || 1, height: rowCount || 1 });
  const imageContext = image.getContext("2d");
  for (let row = 0; row < rowCount; row++) {
    for (let column = 0; column < columnCount; column++) {
      const code = getTileCode(column, row);
      if (!code) continue;
      imageContext.fillStyle = CONFIDENCE_SCALE.getColor(decodeConfidence(code));
      imageContext.fillRect(column, row, 1, 1);
    }
  }
  const drawUnderlay = (context, { projectX, projectY, scale }) => {
    context.imageSmoothingEnabled = false;
    context.drawImage(
      image,
      projectX(left),
      projectY(top),
      columnCount * tileSize * scale,
      rowCount * tileSize * scale,
    );
  };
  const canvas = view.createCanvas({
    drawUnderlay,
    drawOverlay: createRegionOverlay(sample),
    label: "Confidence tiles",
  });
  canvas.tooltip = ({ offsetX, offsetY }) => {
    const { projectX, projectY, scale } = view.getProjection(canvas.clientWidth);
    const column = Math.floor((offsetX - projectX(left)) / scale / tileSize);
    const row = Math.floor((offsetY - projectY(top)) / scale / tileSize);
    const code =
      column >= 0 && column < columnCount && row >= 0 && row < rowCount && getTileCode(column, row);
    const coordinates = `x ${left + column * tileSize}, y ${top + row * tileSize}`;
    return code && `${coordinates}\nConfidence: ${formatFixed(decodeConfidence(code))}`;
  };
  return canvas;
}

function renderRegionNeighbors(container, region) {
  const { neighbours: neighbors, regions } = DATA;
  const regionRows = range(neighbors.sample.length).filter((row) =>
    ["sample", "x", "y"].every((key) => neighbors[key][row] === regions[key][region]),
  );
  const getNeighborCount = (row) => neighbors.n_neighbours[row];
  const tableRows = LABELINGS.map((name, labeling) => {
    const labelingRows = regionRows.filter((row) => neighbors.labelling[row] === labeling);
    const totalCount = sum(labelingRows.map(getNeighborCount));
    const segments = sortDescending(labelingRows, getNeighborCount).map((row) => {
      const type = neighbors.cell_type[row];
      const fraction = getNeighborCount(row) / totalCount;
      return { type, fraction, label: `${TYPE_NAMES[type]} ${formatPercent(fraction, 0)}` };
    });
    const bars = segments.map(({ type, fraction, label }) =>
      createHtml("div", { style: `flex:${fraction};background:${TYPE_COLORS[type]}`, tooltip: label }),
    );
    const topSegments = segments.slice(0, 3).filter(({ fraction }) => fraction >= 0.01);
    return [
      createTableCell(name),
      createTableCell(createHtml("div", { class: "stacked-bar" }, bars), "bar-cell"),
      createTableCell(topSegments.map(({ label }) => label).join(", ")),
    ];
  });
  setChildren(
    container,
    regionRows.length
      ? createTable([], tableRows)
      : createHint(
          "Neighbours are counted only for the cohort's worst regions, and for cells with every marker.",
        ),
  );
}

function renderRegions(view, sample) {
  const regions = getSampleRegions(sample);
  if (!regions.length) return setChildren(getElement("regions"));
  const { x, y, n_cells, mean_confidence, side: regionSize, total } = DATA.regions;
  const labels = regions.map(
    (region) =>
      `x ${x[region]}, y ${y[region]}: ${n_cells[region]} cells, ` +
      `confidence ${formatFixed(mean_confidence[region])}`,
  );
  const select = setOptions(createHtml("select", { "aria-label": "Region" }), labels);
  const container = createHtml("div");
  const zoomToRegion = () => {
    const region = regions[select.value];
    view.setView(x[region] + regionSize / 2, y[region] + regionSize / 2, 2.5 * regionSize);
  };
  select.onchange = () => renderRegionNeighbors(container, regions[select.value]);
  select.onchange();
  setChildren(
    getElement("regions"),
    createHtml("h3", {}, "What the cells of a flagged region (boxed) resemble"),
    createHint(
      select,
      " ",
      createHtml("button", { onclick: zoomToRegion }, "Zoom to it"),
      " The types of their nearest template cells in marker space. ",
      createHtml("code", {}, "qc/region_neighbours.csv"),
    ),
    container,
    total > x.length &&
      createHint(
        `Only the worst ${formatInteger(x.length)} of the cohort's ${formatInteger(total)} ` +
          "flagged regions are boxed.",
      ),
  );
}

function renderTissue(sample) {
  const view = ScatterView.fromSample(DATA.tissue, sample);
  const { labels } = DATA.tissue;
  const sampleTypes = new Set();
  for (const cellTypes of labels) {
    for (let cell = view.start; cell < view.end; cell++) sampleTypes.add(cellTypes[cell]);
  }
  const getTypeColor = renderTypeLegend(
    getElement("tissue-legend"),
    sortDescending(sampleTypes, (type) => getCellCount(sample, type)),
    () => view.requestRedraw(),
    (type) => (type > UNKNOWN_TYPE ? NaN : getTypeFraction(sample, type)),
  );
  const filterCheckbox = getElement("disagreements-only");
  const [consensusPanel, ...methodPanels] = LABELINGS.map((name, labeling) => {
    const getColor = (cell) => {
      const type = labels[labeling][cell];
      const isFilteredOut =
        labeling !== CONSENSUS_LABELING &&
        filterCheckbox.checked &&
        type === labels[CONSENSUS_LABELING][cell];
      return isFilteredOut ? null : getTypeColor(type);
    };
    return createPanel(name, createTypeMap(view, sample, labeling, getColor));
  });
  const { tileSize } = getTileGrid(sample);
  const title = [
    `Confidence, ${tileSize}×${tileSize}-pixel tiles `,
    tileSize > DATA.tiles.side && "(merged for display) ",
    CONFIDENCE_SCALE.createLegend("0", "1"),
  ];
  setChildren(getElement("main-maps"), consensusPanel, createPanel(title, createConfidenceMap(view, sample)));
  setChildren(getElement("method-maps"), methodPanels);
  renderRegions(view, sample);
  const cellCount = SAMPLES.n_cells[sample];
  setChildren(
    getElement("sample-summary"),
    view.pointCount < cellCount
      ? `Showing ${formatInteger(view.pointCount)} of ${formatInteger(cellCount)} cells; ` +
          "the rest are thinned out for display or have no position. "
      : `${formatCount(cellCount, "cell")}. `,
    `Mean confidence ${formatFixed(SAMPLES.mean_confidence[sample])}. `,
    SAMPLES.reason[sample] && createHtml("span", { class: "alert" }, `Flagged: ${SAMPLES.reason[sample]}.`),
  );
  getElement("sample").value = sample;
  getElement("reset-zoom").onclick = () => view.resetView();
  filterCheckbox.onchange = () => view.requestRedraw();
}

function navigateToSample(sample) {
  renderTissue(sample);
  getElement("tissue").scrollIntoView();
}

// Render the consensus and confidence maps of `sample` in the summary section.
function renderSamplePreview(sample) {
  const view = ScatterView.fromSample(DATA.tissue, sample);
  const reason = FLAGGED_SAMPLES.length
    ? "flagged"
    : SAMPLES.name.length > 1
      ? "lowest confidence"
      : "consensus";
  const getColor = (cell) => TYPE_COLORS[DATA.tissue.labels[CONSENSUS_LABELING][cell]];
  const suffix = view.pointCount < SAMPLES.n_cells[sample] ? ", thinned" : "";
  const panels = [
    createPanel(
      `${SAMPLES.name[sample]} (${reason}${suffix})`,
      createTypeMap(view, sample, CONSENSUS_LABELING, getColor),
    ),
    createPanel(["Confidence ", CONFIDENCE_SCALE.createLegend("0", "1")], createConfidenceMap(view, sample)),
  ];
  setChildren(getElement("sample-preview"), createHtml("div", { class: "maps" }, panels));
}

if (DATA.tissue) {
  const sampleCount = SAMPLES.name.length;
  const hasCoordinates = (sample) => DATA.tissue.starts[sample + 1] > DATA.tissue.starts[sample];
  // Start with the sample of lowest confidence, preferring flagged samples.
  const [initialSample = 0] = [FLAGGED_SAMPLES, range(sampleCount)].flatMap((samples) =>
    sortDescending(samples.filter(hasCoordinates), (sample) => -SAMPLES.mean_confidence[sample]),
  );
  const select = getElement("sample");
  setOptions(
    select,
    SAMPLES.name.map((name, sample) => (SAMPLES.reason[sample] ? `${name} (flagged)` : name)),
  );
  select.onchange = () => renderTissue(+select.value);
  getElement("earlier").onclick = () => renderTissue((+select.value + sampleCount - 1) % sampleCount);
  getElement("later").onclick = () => renderTissue((+select.value + 1) % sampleCount);
  renderTissue(initialSample);
  renderSamplePreview(initialSample);
}
